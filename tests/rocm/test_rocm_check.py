"""`jax-mx check` on the modelled GPU."""

import dataclasses
import functools

import modelled
import pytest

import jax_mx as mx
from jax_mx import cli
from jax_mx.backend import current_backend
from jax_mx.cli import check, check_cases
from jax_mx.lowering_rules.rocm import selection, targets


@pytest.fixture
def check_on(gpu, monkeypatch, capsys):
    def run(arch, only):
        def execute(function, *args):
            return gpu.compile(arch, function, *args, backend=current_backend().name)(*args)

        monkeypatch.setattr(selection, "device_architectures", lambda: {arch})
        monkeypatch.setattr(check, "explain", functools.partial(check.explain, platform="rocm"))
        monkeypatch.setattr(check, "_runs_on_rocm", lambda: True)
        monkeypatch.setattr(check, "_execute", execute)
        return cli.main(["check", "--only", only]), capsys.readouterr().out

    return run


def test_it_checks_both_fp4_instructions_of_gfx1250(check_on):
    status, report = check_on("gfx1250", "matmul nvfp4 x nvfp4")
    assert status == 0 and "2 agree, 0 fail" in report, report
    assert "architecture: gfx1250" in report and "flydsl 0.5.0" in report
    assert "wmma_16x16x128" in report and "wmma_32x16x128" in report


def test_it_reports_a_wrong_layout(check_on, monkeypatch):
    target = targets.TARGETS["gfx950"]
    wrong = dataclasses.replace(target.packed[0], runs={8: 32, 6: 32, 4: 32})
    monkeypatch.setitem(targets.TARGETS, "gfx950", dataclasses.replace(target, packed=(wrong,)))
    status, report = check_on("gfx950", "matmul mxfp8_e4m3 x mxfp4")
    assert status == 1 and "values differ by more than" in report, report


def test_a_named_architecture_is_checked_on_its_device(check_on):
    with mx.use_backend("auto", rocm_arch="gfx950"):
        status, report = check_on("gfx950", "saturating_cast keep_inf e5m2fnuz")
    assert "Nothing was checked" not in report and "1 have no kernel" in report, (status, report)


def test_a_case_reaches_block_32_wmma_with_e4m3_scales(check_on):
    format = mx.Format("e2m1", 32, "e4m3")
    status, report = check_on("gfx1250", f"matmul {format} x {format}")
    assert status == 0 and "scaled_wmma_16x16x128_block32" in report, report


def test_a_case_reaches_the_swapped_kernel(monkeypatch):
    swaps, plan = [], rules.matmul.plan_product

    def recording(*args, **kwargs):
        program, swapped = plan(*args, **kwargs)
        swaps.append(swapped)
        return program, swapped

    monkeypatch.setattr(rules.matmul, "plan_product", recording)
    (case,) = [case for case in check_cases.cases() if "x bf16 N=3" in case.name]
    modelled.lower("gfx950", case.function, *case.make_arguments())
    assert swaps == [True]


@pytest.mark.slow
@pytest.mark.parametrize("arch", modelled.ARCHS)
def test_every_case_agrees(check_on, arch):
    status, report = check_on(arch, "")
    print(report)
    assert status == 0
