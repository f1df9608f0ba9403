"""Optional logging of a run's metrics to TensorBoard, Weights & Biases or MLflow."""
