"""FP8 formats, scaled tensors, and the one rounding that everything else shares."""
