"""Threads that make their first calls of OpenVINO at one moment."""

import subprocess
import sys

from flobject_scale.encoders.models.on_cpu import openvino, opset

# As in a command whose compiled model is cached, no array has reached OpenVINO before the threads start.
RACE = """
import sys, threading, time
from flobject_scale.encoders.models.on_cpu import openvino

tensor = openvino.Core().import_model(sys.stdin.buffer.read(), "CPU").create_infer_request().get_input_tensor()
sys.setswitchinterval(1e-6)
moment = time.monotonic() + 0.05

def read():
    while time.monotonic() < moment:
        pass
    print(tensor.data.size, end="")

for _ in range(4):
    threading.Thread(target=read).start()
"""


def test_threads_that_start_together_do_not_deadlock():
    parameter = opset.parameter([1], openvino.Type.f32)
    model = openvino.Model([opset.result(opset.relu(parameter))], [parameter])
    compiled = openvino.Core().compile_model(model, "CPU").export_model().getvalue()
    run = subprocess.run([sys.executable, "-c", RACE], input=compiled, capture_output=True, timeout=60, check=True)
    assert run.stdout == b"1111"
