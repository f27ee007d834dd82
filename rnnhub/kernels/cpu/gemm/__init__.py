"""Matrix multiplication (GEMM) in float32, bfloat16 and int8."""
