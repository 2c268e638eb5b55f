"""Prints each tag's count and percentiles from a histogram log, as JSON."""

import json
import sys

from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader


def empty():
    return HdrHistogram(1, 3_600_000_000_000, 3)


reader = HistogramLogReader(sys.argv[1], empty())
totals = {}
while (histogram := reader.get_next_interval_histogram()) is not None:
    totals.setdefault(histogram.get_tag(), empty()).add(histogram)

figures = {
    tag: {"count": total.get_total_count()}
    | {str(percent): total.get_value_at_percentile(percent) for percent in (50, 99, 99.9)}
    for tag, total in totals.items()
}
print(json.dumps(figures))
