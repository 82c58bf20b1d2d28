"""How our part of a model's compile time grows with its layers. It needs no GPU.

python benchmarks/layers.py [--model llama] [--layers 4,10,20,40]

The model has meta tensors. The time is that of this process, from the ATen graphs of a training
step to their plans. It leaves out torch's tracing and NVRTC.
"""

import argparse
import os
import time
from contextlib import suppress

import torch
import transformers

from fuser.frontend.torch_backend.compiler import Compiler
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.report.meta_tensors import without_meta
from fuser.frontend.torch_backend.runner import Runner
from fuser.runtime.compile.plan import Launch
from fuser.runtime.program import clear_caches

MODELS = {
    "llama": lambda layers: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8)
    ),
    "gpt2": lambda layers: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers)),
}


class Compiled(Exception):
    pass


class TimedCompiler(Compiler):
    def __init__(self, module):
        super().__init__(module, Options(strict=True, simulate=True))
        self.seconds, self.nodes, self.plans = 0.0, 0, []

    def compile_graph(self, module, kind):
        start = time.process_time()
        run = super().compile_graph(module, kind)
        self.seconds += time.process_time() - start
        self.nodes += len(module.graph.nodes)
        return run

    def make_runner(self, module, translated, device, kind):
        runner = Runner(module, translated, device, strict=True)
        self.plans.append(runner.plan(runner.example_inputs()))
        return runner


def measure(name, layers):
    with torch.device("meta"):
        model = MODELS[name](layers).bfloat16().train()
        tokens = torch.zeros(4, 1024, dtype=torch.long)
    model.loss_type, compilers = "ForCausalLM", []

    def stop(*inputs):
        raise Compiled

    def backend(module, examples):
        module, examples = without_meta(module, examples)
        compilers.append(compiler := TimedCompiler(module))
        compiler.compile(examples)
        compiler.compile_graph(compiler.backward, "backward")
        return stop

    torch.compiler.reset()
    clear_caches()
    with suppress(Compiled):
        torch.compile(model, backend=backend, fullgraph=True)(
            tokens, labels=tokens, use_cache=False
        )
    return compilers[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--layers", default="4,10,20,40")
    arguments = parser.parse_args()
    os.environ["FUSER_CACHE_MB"] = "0"
    print(f"{'layers':>6}{'nodes':>8}{'seconds':>9}{'kernels':>9}{'launches':>10}")
    for layers in map(int, arguments.layers.split(",")):
        result = measure(arguments.model, layers)
        kernels = len({kernel.unit for plan in result.plans for kernel in plan.kernels})
        launches = sum(isinstance(step, Launch) for plan in result.plans for step in plan.steps)
        print(
            f"{layers:6}{result.nodes:8}{result.seconds:9.2f}{kernels:9}{launches:10}", flush=True
        )


if __name__ == "__main__":
    main()
