"""The four ways to multiply by an FP8 weight. `fp8.matmul.dispatch` picks among them."""
