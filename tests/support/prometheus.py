"""Reading metrics as Prometheus would."""

import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def samples(text, **labels):
    """The values, by name, of the samples that have these labels."""
    return {
        sample.name: sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    }


def complaints_of_promtool(text):
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    return result.stdout + result.stderr
