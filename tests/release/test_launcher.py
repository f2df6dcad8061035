"""The SageMaker example's launcher under SDK 3, against moto; then the job that it uploaded."""

import json
from pathlib import Path

import boto3
import pytest
from containers import EXAMPLE, Host, example_hyperparameters
from environments import Environment
from moto.server import ThreadedMotoServer
from training import checkpoints, metrics

ROLE = "arn:aws:iam::123456789012:role/training"
NO_REPORTS = {"SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}

# In places the SDK names AWS's own address, whatever it is told. That must fail, not go out.
ON_LOOPBACK = """
import runpy, sys
def refuse(event, arguments):
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1", arguments[0]
sys.addaudithook(refuse)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def aws(dummy_aws, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    Path("sdk.yaml").write_text(json.dumps({"SchemaVersion": "1.0"} | NO_REPORTS))
    variables = dummy_aws | {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_DEFAULT_REGION": "us-east-1",
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(Path("sdk.yaml").absolute()),
        "SAGEMAKER_VALIDATE_ROLE": "false",  # moto cannot simulate a policy
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield boto3.Session()
    server.stop()


def download(aws, channel):
    bucket, _, prefix = channel["DataSource"]["S3DataSource"]["S3Uri"][5:].partition("/")
    folder = Path("channels", channel["ChannelName"])
    for item in aws.resource("s3").Bucket(bucket).objects.filter(Prefix=prefix):
        path = folder / item.key.removeprefix(prefix).lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(item.get()["Body"].read())
    return folder


@pytest.mark.thorough
def test_the_job_that_the_launcher_starts_saves_on_sigterm(aws, small_gpt2):
    sdk = Environment("sdk")
    del sdk.variables["PIP_CONSTRAINT"]
    sdk.borrow("numpy", "scipy")
    sdk.install("sagemaker-train==1.27.*")  # the part of SDK 3.32 that has ModelTrainer
    aws.client("s3").create_bucket(Bucket="bucket")
    flags = ["--role", ROLE, "--prefix", "s3://bucket/patents", "--spot"]
    sdk.run(sdk.python, "-c", ON_LOOPBACK, EXAMPLE / "launch.py", *flags)
    client = aws.client("sagemaker")
    (name,) = (
        job["TrainingJobName"] for job in client.list_training_jobs()["TrainingJobSummaries"]
    )
    job = client.describe_training_job(TrainingJobName=name)
    assert job["CheckpointConfig"]["LocalPath"] == "/opt/ml/checkpoints"
    assert job["HyperParameters"] == {k: str(v) for k, v in example_hyperparameters().items()}

    smaller = {"init": small_gpt2, "steps": 10**6, "ranks_per_host": 2}
    smaller["eval_every"] = 1000  # Each best step would be saved, and hide the save at the stop.
    channels = {c["ChannelName"]: download(aws, c) for c in job["InputDataConfig"]}
    host = Host("ml", job["HyperParameters"] | smaller, channels)
    for path in (host.base / "input" / "data" / "sm_drivers").rglob("*.*"):
        if path.suffix in (".py", ".sh"):
            path.write_text(path.read_text().replace("/opt/ml", str(host.base)))
    how = job["AlgorithmSpecification"]
    command = [*how["ContainerEntrypoint"], *how["ContainerArguments"]]
    image = Environment("image")  # it has torch, and gets the rest from the launcher's wheel
    image.borrow("torch", "sympy", "networkx", "numpy", "pyarrow")
    image.install(*channels["code"].glob("*.whl"))  # ahead, so that the wait below is short
    (image.bin / "pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (image.bin / "pip").chmod(0o755)
    variables = image.variables | {"TRAINING_JOB_NAME": name, "PYTHONPATH": ""}
    try:
        host.start([word.replace("/opt/ml", str(host.base)) for word in command], variables)
        host.wait_for_step(3)
        host.process.terminate()  # the first process alone, as SageMaker does
        host.ends_with(143)
    finally:
        host.kill()
    assert [path.name for path in checkpoints(host.run)] == [f"step-{len(metrics(host.run)):08d}"]
    assert not host.failure.exists()
