"""From checkpoints to bundles: ONNX, quantisation and the accuracy gate."""

import vesselseg  # noqa: F401 (switches off the telemetry of dependencies)
