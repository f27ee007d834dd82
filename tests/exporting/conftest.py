import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime
