"""Time, peak memory and quality of `fp8-server quantize` on a CPU, beside llmcompressor if its Python is named.

Each tool runs as a user would start it, in a new process, so times include imports. checkpoint_quality.py rates every
checkpoint. The texts ship with Python, and differ a little between its versions.
"""

import argparse
import inspect
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

HERE = Path(__file__).parent
FP8_SERVER = [sys.executable, "-m", "fp8_server"]
TOKENS, WINDOW, CALIBRATION_WINDOW = 4096, 512, 256


def prose_paragraphs() -> list[str]:
    """The distinct paragraphs of Python's help topics, without code and tables."""
    blocks = (block for name in sorted(topics) for block in re.split(r"\n\s*\n", topics[name]))
    paragraphs = dict.fromkeys(" ".join(block.split()).encode("ascii", "ignore").decode() for block in blocks)
    return [text for text in paragraphs if len(text) > 80 and len(re.findall("[A-Za-z ]", text)) > 0.88 * len(text)]


def write_texts(folder: Path, model: Path) -> tuple[Path, dict[str, Path]]:
    """The calibration file, and the texts to evaluate on. They share no paragraph."""
    paragraphs, tokenizer = prose_paragraphs(), Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode("\n".join(text for index, text in enumerate(paragraphs) if index % 10)).ids
    starts = range(0, 8 * TOKENS, 8 * CALIBRATION_WINDOW)
    samples = [tokenizer.decode(ids[start : start + CALIBRATION_WINDOW]) for start in starts]
    calibration = folder / "calibration.jsonl"
    calibration.write_text("".join(json.dumps({"text": sample}) + "\n" for sample in samples))
    texts = {
        "prose": "\n".join(paragraphs[::10]),
        "code": inspect.getsource(textwrap),
    }
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)
    return calibration, {name: folder / f"{name}.txt" for name in texts}


def run(command: list[object]) -> tuple[str, float, float, float]:
    """Its output, wall and CPU seconds, and peak resident MB. A child inherits our peak, so we import no torch."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{process.args} failed:\n{log.read()}")
        return output.read(), wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def commands(model: Path, calibration: Path, llmcompressor: Path | None) -> dict[str, list[object]]:
    """Each lacks only its output folder."""
    ours = [*FP8_SERVER, "quantize", model, "--device", "cpu", "--scheme"]
    calibrated = ["--calibration", calibration]
    found = {
        "dynamic": [*ours, "dynamic"],
        "dynamic-calibrated": [*ours, "dynamic", *calibrated],
        "block": [*ours, "block"],
        "block-calibrated": [*ours, "block", *calibrated],
        "static-kv": [*ours, "static", "--kv-scales", *calibrated],
    }
    if llmcompressor:
        theirs = [llmcompressor, HERE / "llmcompressor_quantize.py", "--scheme"]
        found |= {
            "llmcompressor-dynamic": [*theirs, "dynamic", model],
            "llmcompressor-dynamic-model-free": [*theirs, "dynamic", "--model-free", model],
            "llmcompressor-dynamic-gptq": [*theirs, "dynamic", "--gptq", *calibrated, model],
            "llmcompressor-static-kv": [*theirs, "static-kv", *calibrated, model],
            "llmcompressor-static-kv-gptq": [*theirs, "static-kv", "--gptq", *calibrated, model],
        }
    return found


def measure_speed(tools: dict[str, list[object]], folder: Path) -> None:
    print("| Checkpoint | Wall, s | CPU, s | Peak memory, MB |\n|---|---|---|---|")
    for name, command in tools.items():
        _, wall, cpu, memory = run([*command, folder / name])
        print(f"| {name} | {wall:.1f} | {cpu:.1f} | {memory:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--llmcompressor", type=Path, metavar="PYTHON", help="the Python of an environment that has it")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the checkpoints to make, as the tables name them")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the checkpoints and texts")
    arguments = parser.parse_args()
    model = Path(arguments.model)
    if not model.is_dir():
        model = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    threads = os.environ.get("OMP_NUM_THREADS", "default")
    print(f"{platform.machine()}, {os.cpu_count()} cores, threads: {threads}, Python {platform.python_version()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        calibration, texts = write_texts(folder, model)
        tools = commands(model, calibration, arguments.llmcompressor)
        if unknown := set(arguments.only or ()) - tools.keys():
            parser.error(f"--only takes {', '.join(tools)}, but not {', '.join(unknown)}")
        tools = {name: tools[name] for name in arguments.only or tools}
        measure_speed(tools, folder)
        print(flush=True)
        rated = [folder / name for name in tools if "model-free" not in name]
        rate = [sys.executable, HERE / "checkpoint_quality.py", model, *rated, "--texts", *texts.values()]
        subprocess.run([*rate, "--window", str(WINDOW), "--max-tokens", str(TOKENS)], check=True)


if __name__ == "__main__":
    main()
