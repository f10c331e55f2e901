"""Whole steps of models with random weights: what `bench models` runs and `bench compile` compiles."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from meshfuse.bench.backends import compile_with
from meshfuse.bench.networks import GPT2, Bert, Config, Llama, ResNet
from meshfuse.bench.options import positive_integer


def _tokens(config: Config) -> list[Tensor]:
    return [torch.randint(config.vocabulary, (config.batch, config.length))]


def _labelled_images(config: Config) -> list[Tensor]:
    images = torch.randn(config.batch, config.length, config.length, 3).permute(0, 3, 1, 2)
    return [images, torch.randint(config.vocabulary, (config.batch,))]


@dataclass(frozen=True)
class Model:
    network: Callable[[Config], nn.Module]
    inputs: Callable[[Config], list[Tensor]]
    on_gpu: Config
    on_cpu: Config
    is_training: bool = True


MODELS = {
    "llama_train": Model(Llama, _tokens, Config(8, 2048, 32000, 4, 2048), Config(4, 256, 4096, 4, 256)),
    "gpt2_train": Model(GPT2, _tokens, Config(12, 768, 50257, 16, 512), Config(4, 256, 4099, 4, 256)),
    "bert_inference": Model(
        Bert, _tokens, Config(12, 768, 30522, 1, 128), Config(4, 256, 4096, 1, 128), is_training=False
    ),
    "resnet_train": Model(ResNet, _labelled_images, Config(8, 64, 1000, 256, 224), Config(4, 16, 100, 16, 96)),
}


def add_layers_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=positive_integer, metavar="N", help="give every model N layers")


class Instance:
    """A model's weights and inputs on a device: in bfloat16 on a GPU, and smaller and in float32 on a CPU."""

    def __init__(self, model: Model, device: torch.device, layers: int | None) -> None:
        config, dtype = (model.on_gpu, torch.bfloat16) if device.type == "cuda" else (model.on_cpu, torch.float32)
        config = replace(config, layers=layers or config.layers)
        torch.manual_seed(0)
        with device:
            network, inputs = model.network(config), model.inputs(config)
        self.network = network.to(dtype, memory_format=torch.channels_last).train(model.is_training)  # type: ignore[call-overload]
        self.inputs = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs]

    def step_under(self, backend: str) -> Callable[[], Tensor]:
        """A forward pass, and a backward one if the model is training."""
        compiled, is_training = compile_with(backend, self.network), self.network.training

        def step() -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(is_training):
                result = compiled(*self.inputs)
            if is_training:
                result.backward()
                self.network.zero_grad()
            return result.detach()

        return step
