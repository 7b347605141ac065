"""Runs each script named on stdin in a child, in which some packages cannot be imported.

A line of JSON asks for one; a line of JSON answers with its exit status and its error output.
"""

import json
import os
import runpy
import sys
import traceback

import torch
import torch._dynamo  # a library operator's first call imports it, which takes seconds

import conformance.replay  # noqa: F401  (each replay would import it again)

torch.set_num_threads(1)
# A first backward with a cotangent imports much, which every child would do again.
torch.ones(1, requires_grad=True).sin().backward(torch.ones(1))
del sys.path[0]

for line in sys.stdin:
    request = json.loads(line)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.chdir(request["directory"])
        absent = [name for name in sys.modules if name.partition(".")[0] in request["absent"]]
        sys.modules.update(dict.fromkeys([*request["absent"], *absent]))
        status = 0
        try:
            runpy.run_path(request["script"], run_name="__main__")
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        output = pipe.read()
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output]), flush=True)
os._exit(0)  # unloading torch takes a second
