"""Prometheus's text format, quickly enough for a router that asks twenty times a second."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class _Families(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def render(families: Iterable[Metric], labels: Mapping[str, str]) -> str:
    families = list(families)
    for family in families:
        family.samples = [each._replace(labels={**each.labels, **labels}) for each in family.samples]
    return generate_latest(_Families(families)).decode()


class Histogram:
    """prometheus_client's is too slow for each token, and for TGI's 1600 buckets. It writes our lines' names once."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float], labels: Mapping[str, str]) -> None:
        self._bounds = list(bounds)
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        empty = [(floatToGoString(bound), 0) for bound in (*bounds, float("inf"))]
        lines = render([HistogramMetricFamily(name, meaning, empty, 0)], labels).split("\n")[:-1]
        self.heading = f"{lines[0]}\n{lines[1]}\n"
        self._layout = "".join(f"{line.rpartition(' ')[0].replace('%', '%%')} %s\n" for line in lines[2:])

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def samples(self) -> str:
        buckets = list(itertools.accumulate(self._counts))
        return self._layout % (*buckets, buckets[-1], self._sum)


def render_histograms(histograms: Iterable[Histogram]) -> str:
    """Those that differ only in their labels share a heading."""
    families: dict[str, str] = {}
    for each in histograms:
        families[each.heading] = families.get(each.heading, each.heading) + each.samples()
    return "".join(families.values())
