"""Reading a program and estimating its time. The expected figures are worked out by hand."""

import pytest

from ocl.errors import InputError
from ocl.tools.aot import hlo, roofline
from ocl.tools.aot.gpus import GPUS, Target
from tests.support.commands import refusal

PRODUCT = (
    '= (bf16[10000,10000]{1,0}, s8[4194304]{0}) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul", '
    'metadata={op_name="transpose(jvp())/dot_general"}, backend_config={"lhs_contracting_dimensions":["1"]}'
)
SUM = '= ((f32[67500000]{0}), f32[67500000]{0}) all-reduce-start(%g), metadata={op_name="f/gradients/psum"}'
PROGRAM = f"""HloModule step

%body (p: (s32[], f32[8])) -> (s32[], f32[8]) {{
  %p = (s32[], f32[8]{{0}}) parameter(0)
  %v = f32[8]{{0}} get-tuple-element(%p), index=1
  ROOT %half = bf16[8]{{0}} fusion(%v), kind=kLoop, calls=%convert
}}

%condition (q: (s32[], f32[8])) -> pred[] {{
  ROOT %true = pred[] constant(true)
}}

ENTRY %main (x: bf16[10000,10000], g: f32[67500000]) -> f32[] {{
  %x = bf16[10000,10000]{{1,0}} parameter(0)
  %g = f32[67500000]{{0}} parameter(1)
  %early {SUM}
  %first {PRODUCT}
  %early-done = f32[67500000]{{0}} all-reduce-done(%early)
  %loop = (s32[], f32[8]{{0}}) while(%t), condition=%condition, body=%body, backend_config={{"known_trip_count":{{"n":"7"}}}}
  %second {PRODUCT}
  %late {SUM}
  ROOT %late-done = f32[67500000]{{0}} all-reduce-done(%late)
}}
"""  # noqa: E501


def test_each_kernel_counts_its_inputs_and_outputs_and_a_loop_counts_each_turn():
    program = {each.name: each for each in hlo.instructions(PROGRAM)}
    assert list(program) == ["%early", "%first", "%early-done", "%half", "%second", "%late", "%late-done"]
    assert (program["%first"].bytes, program["%first"].flops) == (3 * 2 * 10**8, 2 * 10**12)  # without its workspace
    assert (program["%half"].bytes, program["%half"].repeats) == (8 * 4 + 8 * 2, 7)
    assert program["%early"].bytes_sent(8) == 2 * 270e6 * 7 / 8


def test_a_transfer_costs_time_only_where_no_kernel_hides_it():
    program, product, transfer = hlo.instructions(PROGRAM), 2e12 / 680e12, 20e-6 + 472.5e6 / (0.75 * 450e9)
    result = roofline.estimate(program, Target.parse("h100:8"))
    assert result["estimate"]["kernel_ms"] == pytest.approx(2e3 * product)
    assert result["estimate"]["waiting_ms"] == pytest.approx(1e3 * transfer)
    assert result["early_gradient_share"] == 0.5
    (row,) = result["collectives"]
    assert (row["payload"], row["count"], row["bytes_sent"], row["overlapped_bytes"]) == (
        "gradients",
        2,
        945e6,
        472.5e6,
    )

    slow = 20e-6 + 2 * 270e6 * 15 / 16 / (0.75 * 50e9)  # the first transfer now outlasts its product
    waiting = roofline.estimate(program, Target.parse("h100:16"), network=50e9)["estimate"]["waiting_ms"]
    assert waiting == pytest.approx(1e3 * (2 * slow - product))


@pytest.mark.parametrize(
    ("text", "gpu", "hosts", "each"),
    [("h100:8", "h100", 1, 8), (" H200 : 64", "h200", 8, 8), ("B200", "b200", 1, 1), ("a100:12", "a100", 3, 4)],
)
def test_a_target_is_a_gpu_and_a_number(text, gpu, hosts, each):
    target = Target.parse(text)
    assert (target.gpu, target.hosts, target.per_host) == (GPUS[gpu], hosts, each)


@pytest.mark.parametrize("text", ["", "v100:8", "h100:0", "h100:-1", "8", "8:h100", "h100:8:2", "h100:100000"])
def test_another_target_is_refused(text):
    with pytest.raises(InputError, match="--compile-for"):
        Target.parse(text)


def test_two_numbers_of_gpus_are_refused():
    assert "--gpus is 4" in refusal("plan", "digits", "--gpus", 4, "--compile-for", "h100:8")
