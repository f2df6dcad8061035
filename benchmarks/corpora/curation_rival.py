"""datatrove's near-duplicate removal and its Gopher and FineWeb rules, each in one process.

Its MinHash needs `xxhash<4`, so this runs in an environment of its own: see curation.py.

    python -m benchmarks.corpora.curation_rival minhash FOLDER LANGUAGE
    python -m benchmarks.corpora.curation_rival rules FOLDER LANGUAGE [FINEWEB2_CONFIG]

Each prints the CPU seconds that the work took after the imports and spaCy's set-up. `rules` also
prints each document's verdict, and `minhash` the numbers of the documents that it kept.
"""

import json
import sys
import tempfile
import time

import yaml
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.text import split_into_words


def minhash(folder: str, language: str) -> dict:
    with tempfile.TemporaryDirectory() as work:
        signatures = dedup.MinhashDedupSignature(f"{work}/signatures", language=language)
        buckets = dedup.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")
        writer = JsonlWriter(f"{work}/kept", compression=None)
        stages = [
            ([JsonlReader(folder), signatures], 1),
            ([buckets], buckets.config.num_buckets),
            ([dedup.MinhashDedupCluster(f"{work}/buckets", f"{work}/remove")], 1),
            ([JsonlReader(folder), dedup.MinhashDedupFilter(f"{work}/remove"), writer], 1),
        ]
        for number, (steps, tasks) in enumerate(stages):
            LocalPipelineExecutor(steps, tasks, workers=1, logging_dir=f"{work}/{number}").run()
        with open(f"{work}/kept/00000.jsonl") as kept:
            return {"kept": [int(json.loads(line)["id"].rpartition("/")[2]) for line in kept]}


def rules(folder: str, language: str, config: str = "") -> dict:
    """With a configuration, the filters are set as in FineWeb-2, and else as in FineWeb."""
    repetition, quality, fineweb = {}, {}, {}
    if config:
        with open(config) as file:
            given = yaml.safe_load(file)
        repetition = {key: given[key] for key in ("dup_line_frac", "top_n_grams", "dup_n_grams")}
        repetition |= dict.fromkeys(["dup_para_frac", "dup_line_char_frac", "dup_para_char_frac"])
        names = ("min_avg_word_length", "max_avg_word_length", "max_non_alpha_words_ratio")
        quality = {key: given[key] for key in names} | {"stop_words": given["stopwords"]}
        fineweb = {key: given[key] for key in ("line_punct_thr", "new_line_ratio")}
        fineweb |= {"short_line_thr": 1, "char_duplicates_ratio": 0.1}
    steps = [
        filters.GopherRepetitionFilter(language=language, **repetition),
        filters.GopherQualityFilter(language=language, **quality),
        filters.FineWebQualityFilter(language=language, **fineweb),
    ]
    verdicts = []
    for document in JsonlReader(folder).run():
        answers = (step.filter(document) for step in steps)
        verdicts.append(next((answer[1] for answer in answers if answer is not True), None))
    return {"verdicts": verdicts}


if __name__ == "__main__":
    split_into_words("Loading.", sys.argv[3])
    began = time.process_time()
    result = {"minhash": minhash, "rules": rules}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result | {"seconds": time.process_time() - began}))
