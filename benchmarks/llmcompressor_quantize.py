"""The llmcompressor side of quantizing.py, run by the Python of an environment that has it."""

import argparse
import json
from pathlib import Path

SCHEMES = {"dynamic": "FP8_DYNAMIC", "static-kv": "FP8"}


def without_model(model: Path, out: Path, scheme: str) -> None:
    """Its route that works on the files alone, which cannot calibrate."""
    from llmcompressor import model_free_ptq

    model_free_ptq(model, out, SCHEMES[scheme], ignore=["lm_head", "model.embed_tokens"], device="cpu")


def with_model(model: Path, out: Path, scheme: str, calibration: Path | None, gptq: bool) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # On a CPU `quantize` calibrates in float32, which is several times faster there. Its peer gets the same.
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="float32" if gptq else "auto")
    tokenizer = AutoTokenizer.from_pretrained(model)
    recipe, data = {"scheme": SCHEMES[scheme], "ignore": ["lm_head"]}, {}
    if scheme == "static-kv":
        recipe["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
    if calibration:
        samples = tokenizer([json.loads(line)["text"] for line in calibration.read_text().splitlines()])
        data = {
            "dataset": Dataset.from_dict(dict(samples)),
            "num_calibration_samples": len(samples["input_ids"]),
            "max_seq_length": max(map(len, samples["input_ids"])),
            "shuffle_calibration_samples": False,
        }
    modifier = GPTQModifier if gptq else QuantizationModifier
    oneshot(model=loaded, processor=tokenizer, recipe=modifier(**recipe), **data)
    loaded.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scheme", choices=SCHEMES, required=True)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--model-free", action="store_true")
    parser.add_argument("--gptq", action="store_true")
    arguments = parser.parse_args()
    if arguments.model_free:
        without_model(arguments.model, arguments.out, arguments.scheme)
    else:
        with_model(arguments.model, arguments.out, arguments.scheme, arguments.calibration, arguments.gptq)


if __name__ == "__main__":
    main()
