"""The recipe for vLLM, with its own layers and pass manager. Needs an environment with vLLM."""

import pytest
import torch
from torch._inductor import config as inductor_config

import fuserope

pytest.importorskip("vllm")


@torch.no_grad()
def test_the_pass_runs_in_vllms_pass_manager(device):
    from vllm import config, ir
    from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config.utils import Range
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import get_rope

    for op in (ir.ops.rms_norm, ir.ops.rotary_embedding):
        fuserope.define(op.torch_op, op.impls["native"].impl_fn)
    ours, key = fuserope.InductorPass(), "post_grad_custom_post_pass"
    compilation = config.CompilationConfig(
        custom_ops=["none"], inductor_compile_config={key: CallableInductorPass(ours, ours.uuid())}
    )
    settings = config.VllmConfig(
        compilation_config=compilation, device_config=config.DeviceConfig(device)
    )
    with config.set_current_vllm_config(settings), ir.enable_torch_wrap(True):
        norms = [RMSNorm(64).to(device) for _ in range(2)]
        rotary = get_rope(64, 128, dtype=torch.float32).to(device)

        def layer(packed, positions):
            q, k, v = packed.split([256, 128, 128], -1)
            q, k = (n(x.view(len(x), -1, 64)).view(x.shape) for n, x in zip(norms, (q, k)))
            return *rotary(positions, q, k), v

        manager = PostGradPassManager()
        manager.configure(settings)
        if not hasattr(torch.ops._C, "rotary_embedding"):  # vLLM's kernels load only with a GPU
            manager.fix_functionalization = lambda graph: None
        manager.add(settings.compilation_config.inductor_compile_config[key])
        args = torch.randn(7, 512, device=device), torch.arange(7, device=device)
        torch._dynamo.mark_dynamic(args[0], 0), torch._dynamo.mark_dynamic(args[1], 0)
        with (
            pass_context(Range(1, 128)),
            inductor_config.patch({key: manager, "force_disable_caches": True}),
            fuserope.record() as report,
        ):
            got = torch.compile(layer, fullgraph=True)(*args)
        torch.testing.assert_close(got, layer(*args))
    (call,) = report.fused
    assert call.norm and not report.missed, report
