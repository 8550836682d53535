"""The subcommands that need PyTorch and ONNX."""
