"""Runs each script named on stdin in a child of a process that has imported only torch.

A line of JSON asks for one; a line of JSON answers with its exit status and its error output.
"""

import json
import os
import runpy
import sys
import traceback

import torch
import torch._dynamo  # a library operator's first call imports it, which takes seconds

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
        sys.modules.update(dict.fromkeys(request["absent"]))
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
