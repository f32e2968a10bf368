"""The logs here are put together from the format strings in each project's source."""

# ruff: noqa: E501  (other programs' messages are kept whole)

import io
import json
import re
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab.diagnosis import logs, signs
from gpuslab.diagnosis.diagnose import diagnose_file
from gpuslab.tools.installation import version_findings
from tests.support import command_line, examples, slow
from tests.support.failure_logs import (
    ALLOC,
    CASES,
    NO_CONTEXT,
    NO_HANDLE,
    NOT_STARTED,
    REFUSED,
    GiB,
    MiB,
    raised,
    torch,
)

MAPPED = "Mapped name None to device cuda0: {} (0000:01:00.0)\n"


def each_line(change):
    return lambda text: "\n".join(map(change, text.splitlines()))


def wrapped(text, width=37):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))(text)


FORMS = {
    "plain": str,
    "mail": lambda text: textwrap.indent(each_line(lambda line: textwrap.fill(line, 60))(text), "> > "),
    "mail on one line": lambda text: text.replace("\n", " > "),
    "hard-wrapped": wrapped,
    "CRLF": lambda text: wrapped(text).replace("\n", "\r\n"),
    "colours": lambda text: text.replace("Error", "\x1b[1;31mError\x1b[0m").replace(" bytes", "\x1b[0m bytes"),
    "time stamps": lambda text: textwrap.indent(wrapped(text), "2024-03-01T10:20:30.123Z "),
    "bracketed": lambda text: textwrap.indent(wrapped(text), "[2024-03-01 10:20:30,5] [rank0]: "),
    "among other lines": lambda text: "epoch 1, validation error 3%\n" * 50 + text + "\nexit\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_kind_and_figures(case, form):
    text, kind, figures = CASES[case]
    diagnosis = gpuslab.diagnose(FORMS[form](text))
    assert {name: getattr(diagnosis, name) for name in ["kind", *figures]} == {"kind": kind, **figures}
    assert bool(diagnosis.evidence) == bool(diagnosis.remedies) == (kind != "unknown")
    assert bool(diagnosis.alternative) == bool(diagnosis.how_to_tell)


OBSTACLES = [
    (REFUSED, "too old or too new for the card, or the card has compute capability 10"),
    (MAPPED.format("Some Card") + REFUSED, "too old or too new"),
    *(
        (MAPPED.format(name) + REFUSED, "too new for this card")
        for name in ["Tesla V100-SXM2-16GB", "GeForce GTX 1080 Ti", "Quadro P5000"]
    ),
    *(
        (MAPPED.format(name) + REFUSED, "too old for this card")
        for name in ["NVIDIA H100 PCIe", "Quadro RTX 5000", "GeForce GTX 1660", "A100-SXM4-40GB"]
    ),
    *((MAPPED.format(name) + REFUSED, "capability 10 and up") for name in ["NVIDIA B200", "NVIDIA GeForce RTX 5090"]),
    ("nvrtc: error: invalid value for --gpu-architecture (-arch)", "too old or too new"),
    ("GpuArrayException: b'cuLinkAddData: CUDA_ERROR_UNSUPPORTED_PTX_VERSION'", "too new for the driver"),
    (NOT_STARTED + raised("_make_handle", NO_HANDLE.format(1)), "its handle could not be created"),
    (raised("_make_handle", NO_HANDLE.format(1)), "its handle could not be created"),
    (raised("run", NO_CONTEXT), "second thread"),
    (raised("run", "GpuArrayException: b'invalid device context'"), "second thread"),
    ("GpuArrayException: b'nvrtcCompileProgram: NVRTC_ERROR_COMPILATION'", "The GPU never started"),
]


@pytest.mark.parametrize("form", FORMS)
def test_what_keeps_theano_off_the_card_is_named(form):
    for text, words in OBSTACLES:
        diagnosis = gpuslab.diagnose(FORMS[form](text))
        assert (diagnosis.kind, words in diagnosis.summary) == ("setup", True), text


@pytest.mark.parametrize(
    "error", ["No cuda device available", "cuDevicePrimaryCtxRetain: CUDA_ERROR_DEVICE_UNAVAILABLE"]
)
def test_a_refused_context_may_be_the_compute_mode(error):
    assert "prohibited" in str(
        gpuslab.diagnose(NOT_STARTED + raised("init_dev", f"GpuArrayException: b'{error}'")).remedies
    )


def through(line, error, function="<module>"):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in {function}\n    {line}\n{error}\n'


WHOLE_SETS = [
    through("x = torch.from_numpy(data).cuda()", torch("40.00 GiB", "0 bytes", "15.20 GiB", "0 bytes")),
    through("x = torch.tensor(data, device=device)", torch("12.00 GiB", "5.00 GiB", "10.00 GiB", "5.00 GiB")),
    through(
        "model.fit(x, y, batch_size=8)",
        "tensorflow.python.framework.errors_impl.InternalError: Failed copying input tensor from /job:localhost/replica:0/task:0/device:CPU:0 to /job:localhost/replica:0/task:0/device:GPU:0 in order to run _EagerConst: Dst tensor is not initialized.",
    ),
    through(
        "x = jnp.asarray(data)",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 30000000000 bytes.",
    ),
]


@pytest.mark.parametrize("log", WHOLE_SETS)
def test_no_smaller_batch_helps_another_framework_that_uploads_all_its_data(log):
    found = gpuslab.diagnose(log)
    assert (found.kind, "one batch at a time" in found.remedies[0]) == ("dataset-too-large", True)


@pytest.mark.parametrize(
    "log",
    [
        through("xb = xb.to(device)", torch("20.00 MiB", "15.00 GiB", "4.00 MiB", "15.00 GiB")),
        through("mask = torch.ones(n, n).cuda()", torch("40.00 GiB", "1.00 GiB", "14.00 GiB", "1.00 GiB"), "forward"),
        raised("_conv_forward", "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution"),
        raised("backward", "RuntimeError: FIND was unable to find an engine to execute this computation"),
    ],
)
def test_a_batch_or_a_layer_is_no_dataset(log):
    assert gpuslab.diagnose(log).kind == "workspace-too-large"


def test_remedies_have_their_numbers():
    plan = gpuslab.plan(shape=(9 * GiB,), dtype="uint8", memory=3 * GiB)
    assert f"in {plan.n_slabs} slabs" in gpuslab.diagnose(CASES["old upload"][0]).remedies[0]
    assert "1.34 GiB as float32" in gpuslab.diagnose(ALLOC).remedies[0]


@pytest.mark.parametrize("before_the_edge", [-40_000, 0, 100, 120, 160, 400, 20_000])
def test_a_failure_at_a_blocks_edge(before_the_edge):
    filler = "step 17, loss 0.25\n" * (logs.BLOCK // 4)
    text = filler[: 2 * logs.BLOCK - before_the_edge] + "\n" + ALLOC + filler
    assert gpuslab.diagnose(text) == gpuslab.diagnose(ALLOC)


@pytest.mark.parametrize("line", [b"step 17, loss 0.25, GPU memory 3 GB\n", slow(b"cuda")])
def test_a_long_log_takes_little_memory(line):
    log = io.BytesIO(line * (24 * MiB // len(line)) + b"\n" + ALLOC.encode())
    tracemalloc.start()
    kind, peak = diagnose_file(log).kind, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (kind, peak < 16 * MiB) == ("workspace-too-large", True)


@settings(max_examples=examples(300))
@given(st.lists(st.sampled_from([text for text, _, _ in CASES.values()]) | st.text(max_size=9), max_size=4), st.data())
def test_any_text_gets_an_answer(parts, data):
    text = "".join(parts)
    start, stop = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    assert str(gpuslab.diagnose(text[:start] + text[stop:])).split(":")[0] in {kind for _, kind, _ in CASES.values()}


@pytest.mark.parametrize("sign", signs.FAILURES + signs.HINTS, ids=lambda sign: sign.literal)
def test_the_quick_search_hides_no_wording(sign):
    without_lookarounds = re.sub(r"\(\?<?!(?:[^()]|\([^()]*\))*\)", "", sign.pattern.pattern)

    @settings(max_examples=examples(5))
    @given(st.from_regex(without_lookarounds, fullmatch=True))
    def holds_the_literal(text):
        assert sign.literal in text

    holds_the_literal()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_command(tmp_path, encoding):
    (tmp_path / "log").write_text("d\N{LATIN SMALL LETTER E WITH ACUTE}but\n" + FORMS["colours"](ALLOC), encoding)
    report = json.loads(command_line("doctor", tmp_path / "log", "--json").stdout)
    assert (report["kind"], report["shapes"]) == ("workspace-too-large", [[1, 1], [], []])


def test_standard_input_and_a_missing_file(tmp_path):
    assert command_line("doctor", input=ALLOC).stdout.startswith("workspace-too-large: ")
    assert command_line("doctor", tmp_path / "absent").returncode == 2


def test_versions_that_dont_go_together():
    findings = version_findings({"python": "3.10.4", "theano": "1.0.5", "numpy": "1.26.0", "pygpu": "0.7.6"})
    assert [text.split()[0] for level, text in findings if level != "ok"] == ["numpy"]


@pytest.mark.parametrize(
    ("name", "version", "level", "words"),
    [
        ("theano-pymc", "1.1.2", "ok", "works with Theano-PyMC 1.1.2"),
        ("aesara", "2.9.4", "ok", "works with Aesara 2.9.4"),
        ("pytensor", "2.20.0", "problem", "doesn't work with PyTensor 2.20.0. Install 'pytensor>="),
        ("numpy", "2.0.0", "warning", "Theano is not installed"),
    ],
)
def test_the_framework_that_is_there_is_named(name, version, level, words):
    _, finding = version_findings({"python": "3.12.1", name: version})
    assert finding.level == level and words in finding.text
