"""Start a SageMaker job that takes examples/patents to a model-parallel GPT-2.

    python launch.py --role ROLE_ARN --prefix s3://bucket/patents

It needs `sagemaker>=3.32,<4`. The same prefix again goes on from that job's checkpoints.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sagemaker.core import image_uris
from sagemaker.core.helper.session_helper import Session
from sagemaker.core.training.configs import (
    CheckpointConfig,
    Compute,
    InputData,
    OutputDataConfig,
    SourceCode,
    StoppingCondition,
)
from sagemaker.train import ModelTrainer

HERE = Path(__file__).resolve().parent


def source_code(folder):
    """corpusmill travels as a wheel of this clone, since it is in no package index."""
    pip = [sys.executable, "-m", "pip"]
    subprocess.run(
        [*pip, "wheel", "--quiet", "--no-deps", "-w", folder, HERE.parents[1]], check=True
    )
    (wheel,) = folder.glob("*.whl")
    (folder / "requirements.txt").write_text(f"./{wheel.name}[train]\n")
    # The SDK's shell passes no signal on, so corpusmill takes its place.
    return SourceCode(
        source_dir=str(folder), requirements="requirements.txt", command="exec corpusmill sagemaker"
    )


def patents(folder):
    folder.mkdir()
    shutil.copy(HERE.parent / "patents" / "patents.json", folder)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--role", required=True, help="The job's execution role.")
    parser.add_argument("--prefix", required=True, help="Where in S3 all that it stores goes.")
    parser.add_argument("--data", help="Raw text or a corpus, in S3 or here.")
    parser.add_argument("--hyperparameters", default=str(HERE / "hyperparameters.yaml"))
    parser.add_argument("--instance-type", default="ml.g5.12xlarge", help="This one has 4 GPUs.")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--hours", type=int, default=1, help="The most that the job may run.")
    parser.add_argument("--spot", action="store_true", help="Cheaper, and may be interrupted.")
    given = parser.parse_args()

    prefix, seconds = given.prefix.rstrip("/"), given.hours * 3600
    if not (place := re.fullmatch(r"s3://([^/]+)/(.+)", prefix)):
        parser.error(f"--prefix cannot be {given.prefix}. Write it like s3://bucket/patents.")
    session = Session(default_bucket=place[1], default_bucket_prefix=place[2])
    image = image_uris.retrieve(
        "pytorch",
        session.boto_region_name,
        version="2.10.0",
        instance_type=given.instance_type,
        image_scope="training",
    )
    with tempfile.TemporaryDirectory() as scratch:
        trainer = ModelTrainer(
            sagemaker_session=session,
            role=given.role,
            base_job_name="corpusmill",
            training_image=image,
            source_code=source_code(Path(scratch, "code")),
            hyperparameters=given.hyperparameters,
            compute=Compute(
                instance_type=given.instance_type,
                instance_count=given.instances,
                enable_managed_spot_training=given.spot,
            ),
            stopping_condition=StoppingCondition(
                max_runtime_in_seconds=seconds,
                max_wait_time_in_seconds=2 * seconds if given.spot else None,
            ),
            checkpoint_config=CheckpointConfig(s3_uri=f"{prefix}/checkpoints"),
            output_data_config=OutputDataConfig(s3_output_path=f"{prefix}/output"),
        )
        data = given.data or patents(Path(scratch, "data"))
        trainer.train([InputData(channel_name="train", data_source=data)], wait=False, logs=False)
    print(f"The job has started. Its model will be under {prefix}/output.")


if __name__ == "__main__":
    main()
