"""The entry point of a SageMaker training job."""
