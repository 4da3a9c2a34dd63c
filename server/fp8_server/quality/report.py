"""An evaluation's report as a short plain-text table."""

from typing import Any

from fp8_loaders.errors import printable

STAGE_NAMES = {
    "weights": "weights",
    "activations": "+ activations",
    "kv_cache": "+ KV cache",
    "attention": "+ attention",
}
_SHOWN = 5


def render(report: dict[str, Any]) -> str:
    lines = [
        f"Model      {report['model']} ({report['dtype']} on {report['device']})",
        f"Reference  {report['reference']}",
        f"Text       {report['text']} ({report['tokens']} tokens in {report['windows']} windows)",
        "",
        f"{'Rounded':<14}{'Perplexity':>12}{'Mean KL':>10}{'Added':>10}{'99% KL':>10}{'Top-1':>8}",
        f"{'reference':<14}{report['reference_perplexity']:>12.3f}",
    ]
    lines += [
        f"{STAGE_NAMES[stage['rounds']]:<14} {stage['perplexity']:>11.3f} {stage['mean_kl']:>9.5f} "
        f"{stage['added_kl']:>+9.5f} {stage['p99_kl']:>9.5f} {stage['top1_agreement']:>7.1%}"
        for stage in report["stages"]
    ]
    if layers := report["layers"]:
        lines += ["", f"Lowest SQNR of {len(layers)} FP8 layers (median {layers[len(layers) // 2]['sqnr_db']:.1f} dB)"]
        lines += [f"  {layer['sqnr_db']:5.1f} dB  {layer['module']}" for layer in layers[:_SHOWN]]
    if scales := report["scales"]:
        clipping = [scale for scale in scales if scale["clipped_share"]]
        lines += ["", f"{len(clipping)} of {len(scales)} static scales clip values of this text"]
        lines += [
            f"  {100 * scale['clipped_share']:8.2g}%  {scale['scale']} (up to {scale['peak_ratio']:.2f} x its range)"
            for scale in clipping[:_SHOWN]
        ]
    lines += [f"Warning: {warning}" for warning in report["warnings"]]
    return "\n".join(map(printable, lines))
