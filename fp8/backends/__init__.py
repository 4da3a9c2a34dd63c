"""The four ways to multiply by an FP8 weight. `fp8.dispatch` picks among them."""
