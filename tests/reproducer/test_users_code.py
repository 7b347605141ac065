"""However the user's kernel is defined, the script gets hold of it, or says what is missing."""

import base64
import collections
import enum
import functools
import importlib.util
import re
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from conformance import Contract
from conformance.catalogue import find_operator
from conformance.checks.case_result import Failure
from conformance.checks.context import Context
from conformance.checks.evaluation import CheckOptions
from conformance.checks.judge import judge_case
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.reproducer import write_reproducer
from conformance.reproducer.expressions import ExpressionWriter
from conformance.reproducer.literals import tensor_source
from conformance.reproducer.script import Script
from conformance.results import Finding
from tests.reproducer.finding import first_finding, reproducer
from tests.reproducer.switchable import doubled

X = torch.tensor([0.5, -1.25, 2.0])
HOSTILE = 'a\'"`\\ {x} \u00e9\u4e2d\r\nraise SystemExit(0)\x00\ud800 coding: utf-16 """'

USERS_FILE = """\
import torch, conformance

FACTOR = {factor}
print("a side effect that the kernel does not need")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return FACTOR * grad


def check():
    return conformance.check(Double.apply, torch.ones(3), profile="quick")
"""
AS_A_SCRIPT = """
torch.save(FACTOR, "weights.pt")
outcome = check()
with open("reproducer.py", "w") as file:
    file.write(outcome.findings[0].reproducer)
"""


def test_the_kernel_of_a_script_is_copied_and_the_script_is_not_run(
    tmp_path, monkeypatch, run_script
):
    monkeypatch.chdir(tmp_path)
    assert run_script(USERS_FILE.format(factor=3) + AS_A_SCRIPT, (), "my-kernel.py") == ""
    source = (tmp_path / "reproducer.py").read_text()
    assert str(tmp_path) not in source
    (tmp_path / "weights.pt").unlink()
    failure = run_script(source)
    assert not (tmp_path / "weights.pt").exists() and "a side effect" not in failure
    assert "AssertionError: The gradient of `x` is wrong" in failure
    (tmp_path / "repaired.py").write_text(USERS_FILE.format(factor=2))
    assert "put an import in its place" in " ".join(source.replace("# ", "").split())
    imported = re.sub(r"(?m)^Double = unpickled.*", "from repaired import Double", source)
    assert run_script(f"import sys; sys.path.append('.')\n{imported}", absent=()) == ""


@pytest.mark.parametrize("name", ["test_users.py", "my-kernel.py"])
def test_a_file_that_is_not_on_the_path_is_followed_as_it_changes(name, tmp_path, run_script):
    file = tmp_path / "elsewhere" / name
    file.parent.mkdir()
    text = USERS_FILE.replace("torch, conformance", "torch")
    file.write_text(text.format(factor=30))
    spec = importlib.util.spec_from_file_location("some.other_name", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    source = reproducer(module.Double.apply, X)
    assert "AssertionError" in run_script(source)
    file.write_text(text.format(factor=2))
    assert run_script(source) == ""


BUSY_SCRIPT = """\
import sys, torch
sys.path.append({root!r})
from tests.reproducer.finding import reproducer

assert __name__ == "__main__", "a script may not survive being imported"
WEIGHT = torch.rand(()) + 1


@torch.library.custom_op("busy::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_autograd(lambda ctx, grad: 3 * grad)
torch.library.define("busy::thrice", "(Tensor x) -> Tensor")
torch.library.impl("busy::thrice", "cpu", lambda x: 3 * x)
torch.library.register_autograd("busy::thrice", lambda ctx, grad: 2 * grad)


def weighted(x):
    return torch.ops.busy.twice(x) * WEIGHT


for name, kernel in [("twice", weighted), ("thrice", torch.ops.busy.thrice)]:
    with open(name + ".py", "w") as file:
        file.write(reproducer(kernel, torch.ones(3)))
"""


def test_the_operators_of_a_script_are_registered_again_or_asked_for(
    tmp_path, monkeypatch, run_script
):
    monkeypatch.chdir(tmp_path)
    script = BUSY_SCRIPT.format(root=str(Path(__file__).parents[2]))
    assert run_script(script, absent=(), name="busy.py") == ""
    assert "AssertionError" in run_script((tmp_path / "twice.py").read_text())
    asked = run_script((tmp_path / "thrice.py").read_text())
    assert "by the code that registers torch.ops.busy.thrice" in asked


def tripled(x):
    return doubled(x) * 3


def test_a_kernel_in_a_test_file_is_not_copied(run_script):
    source = reproducer(tripled, X)
    assert "test_users_code import tripled" in source and "unpickled" not in source
    assert "AssertionError" in run_script(source, absent=())


def test_a_copy_holds_no_absolute_path():
    script = Script()
    ExpressionWriter(script).source(lambda x: [each for each in x if each])
    (text,) = re.findall(r"= unpickled\('(.*)'", script.text([]))
    data = zlib.decompress(base64.b64decode(text))
    assert b"<lambda>" in data and str(Path.cwd()).encode() not in data


def test_a_lambda_without_source_is_copied(run_script):
    assert "AssertionError" in run_script(reproducer(eval("lambda x: doubled(x)"), X))


def test_a_local_class_and_its_closure_are_copied(run_script):
    factor, output = 3, torch.tensor(2.0)

    class Local(torch.autograd.Function):
        offset = 1

        @staticmethod
        def forward(ctx, x: torch.Tensor, shift=factor):
            """Two
            lines."""
            return x * output + Local.offset + shift

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    source = reproducer(Local.apply, X)
    assert "AssertionError" in run_script(source)
    assert "# A copy of test_a_local_class_and_its_closure_are_copied.<locals>.Local" in source
    assert "torch.tensor(2.0" in source


def test_a_local_library_operator_is_registered_again(run_script):
    @torch.library.custom_op("gradconform_reproducer::local", mutates_args=())
    def local(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    local.register_autograd(lambda ctx, grad: grad * 3)
    source = reproducer(torch.ops.gradconform_reproducer.local, X)
    assert "AssertionError" in run_script(source)


def test_a_catalogue_operator_is_imported_from_its_package(run_script):
    operator = find_operator("gelu")
    twisted = replace(operator, analytic=None, contract=None, framework=lambda x, **_: x.sin())
    source = first_finding(twisted, torch.float32, "forward", profile="quick").reproducer
    assert "from reference_impls." in source and "sys.path" not in source
    assert "AssertionError" in run_script(source, absent=())


def test_a_changed_catalogue_operator_is_rebuilt_for_its_replay(run_script):
    operator = replace(find_operator("gelu"), contract=Contract(view=True))
    source = first_finding(operator, torch.float64, "contract", profile="quick").reproducer
    assert "should share the storage" in run_script(source, absent=()).partition("Error: ")[2]


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_catalogue_operator_is_replayed_by_its_name(run_script):
    operator = find_operator("gelu")
    case = build_case(operator, Recipe(0), torch.float64, "cpu")
    sound = judge_case(Context(operator, "cpu", torch.float64), case, CheckOptions())
    source = write_reproducer(sound, Failure("contract", "", "Wrong"), Finding("contract", "Wrong"))
    assert "find_operator('gelu', ['reference'])" in source
    assert run_script(source, absent=()) == ""


def test_what_cannot_be_rebuilt_leaves_one_marked_line(run_script):
    lock = threading.Lock()
    source = reproducer(lambda x: lock and doubled(x), X)
    (line,) = [each for each in source.splitlines() if "FILL IN" in each]
    assert "cannot be pickled" in run_script(source)
    filled = "import sys; sys.path.append('.')\nfrom tests.reproducer.switchable import doubled as "
    assert "AssertionError" in run_script(source.replace(line, filled + line.split()[0]))


def test_users_words_stay_text(run_script):
    def kernel(**tensors):
        return {HOSTILE: doubled(tensors[HOSTILE]) * len(tensors["note"])}

    source = reproducer(kernel, kwargs={HOSTILE: X, "note": HOSTILE}, name=HOSTILE)
    assert "\u00e9\u4e2d" in source
    assert "AssertionError: The gradient of `a'\"`\\ {x} \u00e9\u4e2d" in run_script(source)


def test_users_words_stay_text_in_a_replay(run_script):
    def kernel(**tensors):
        tensors[HOSTILE].detach().add_(len(tensors["note"]))
        return {HOSTILE: tensors[HOSTILE].sin()}

    options = {"kwargs": {HOSTILE: X, "note": HOSTILE}, "name": HOSTILE, "check": "mutation"}
    failure = run_script(reproducer(kernel, **options), absent=())
    assert "AssertionError: The forward overwrites `a'\"`\\ {x} \u00e9\u4e2d" in failure


def test_a_failure_with_no_script_names_its_case(run_script):
    class Marked(torch.Tensor):
        pass

    failure = run_script(reproducer(doubled, X.as_subclass(Marked)))
    assert "No script could be written (the call holds a tensor subclass)" in failure
    assert "The case is r1-" in failure


def rebuilt(value):
    script = Script()
    name = script.define("rebuilt", ExpressionWriter(script).source(value))
    scope = {}
    exec(script.text([]), scope)
    return scope[name]


@pytest.mark.parametrize(
    "value",
    [
        (None, ..., True, -0.0, float("inf"), 1 + 2j, "it's", b"\x00", slice(1, None, 2), (1,)),
        {"dtype": torch.bfloat16, 3: [torch.Size([2]), torch.device("cpu"), torch.channels_last]},
        [torch.sin, torch.Tensor.sum, torch.nn.functional.gelu, torch.linalg.inv, torch.fft.fft],
        [torch.ops.aten.add.Tensor, torch.nn.Linear, int, max, functools.reduce, collections],
        [collections.OrderedDict(a=1), {1, 2}, torch.nn.attention.SDPBackend.MATH],
    ],
)
def test_values_come_back_equal(value):
    assert rebuilt(value) == value


@pytest.mark.parametrize("drawn", [0, 5])
def test_a_generator_goes_on_where_it_was(drawn):
    generator = torch.Generator().manual_seed(3)
    torch.rand(drawn, generator=generator)
    copy = rebuilt(generator)
    assert torch.equal(torch.rand(2, generator=copy), torch.rand(2, generator=generator))


def test_local_records_keep_their_fields():
    point = collections.namedtuple("Point", "a b")(1, enum.Enum("Mode", "FAST SLOW").SLOW)
    copy = rebuilt(point)
    assert (copy.a, copy.b.name, copy.b.value) == (1, "SLOW", 2)


def test_lambdas_on_one_line_and_clashing_closures_are_told_apart():
    def adder(amount):
        return lambda x: x + amount

    functions = [lambda x: x * 2, lambda x: (lambda y: y * 3)(x), adder(10), adder(20)]
    assert [each(1) for each in rebuilt(functions)] == [2, 3, 11, 21]


def test_a_closure_variable_is_not_captured_by_an_argument():
    def x(value):
        return value + 1

    helper = x
    assert rebuilt([x, lambda x: helper(x)])[1](1) == 2


def test_an_attribute_that_cannot_be_rebuilt_is_left_out_of_a_module():
    module = torch.nn.LSTM(2, 3)
    module.lock = threading.Lock()
    module.register_forward_hook(lambda _, __, output: output[0] * 2)
    x = torch.ones(4, 2)
    assert torch.equal(rebuilt(module)(x), module(x))


def test_a_parametrized_module_uses_the_variables_of_the_script():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 2))
    script, scope = Script(), {}
    values = ExpressionWriter(script)
    values.remember(module.bias, script.define("bias", "torch.nn.Parameter(torch.zeros(2))"))
    name = values.source(module)
    exec(script.text([]), scope)
    assert scope[name].bias is scope["bias"]
    assert torch.equal(scope[name].weight, module.weight)


@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (30, 1), (2, 3, 4), (500,)])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.bool], ids=str
)
def test_tensors_come_back_bit_for_bit(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    drawn_as = torch.complex128 if dtype.is_complex else torch.float64
    tensor = torch.randn(shape, dtype=drawn_as, generator=generator)
    special = torch.tensor([torch.nan, -torch.inf, -0.0, 1e-40])[: tensor.numel() // 2]
    tensor.view(-1)[: len(special)] = special
    tensor = tensor.to(dtype)
    copy = rebuilt(tensor)
    assert (copy.shape, copy.dtype) == (tensor.shape, dtype)
    assert repr(copy.tolist()) == repr(tensor.tolist())


def test_a_tensor_that_the_kernel_holds_keeps_its_strides():
    table = torch.arange(6.0).view(2, 3).T
    assert torch.equal(rebuilt(table), table) and rebuilt(table).stride() == table.stride()


def test_a_tensor_whose_entries_cannot_be_read_is_packed():
    codes = torch.arange(6, dtype=torch.uint8)
    copy = rebuilt(codes.view(torch.float4_e2m1fn_x2))
    assert copy.dtype == torch.float4_e2m1fn_x2 and torch.equal(copy.view(torch.uint8), codes)


def test_a_tensor_that_is_not_dense_is_asked_for():
    ragged = torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged)
    for tensor in (ragged, X.to_sparse(), TwoTensor(X, X)):
        with pytest.raises(SystemExit, match="that is not dense"):
            rebuilt(tensor)


def test_short_numbers_stay_short():
    assert tensor_source(Script(), torch.tensor([0.1, 3])).startswith("torch.tensor([0.1, 3.0]")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_wide_run_widens_the_kernels_own_tensors(dtype, run_script):
    table = torch.arange(6.0).view(3, 2).to(dtype)

    def fn(x):
        rows = (x * x.detach()).to(torch.promote_types(x.dtype, dtype))
        return rows @ table

    script = reproducer(fn, X)
    assert "float64" in script and "The gradient of `x` is wrong: entry" in run_script(script)
