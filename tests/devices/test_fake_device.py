"""The fake device detects injected errors. These tests fill no cache, so they run in this process."""

import pytest
import torch

from tests.devices.fake_device import use_fake_gpu

INVALID_ACTIONS = {
    "arithmetic": lambda x: x + torch.ones(3),
    "a view": lambda x: x[1:] * torch.ones(2),
    "a result": lambda x: torch.where(x.exp() > 0, torch.ones(3), 0),
    "a tensor like it": lambda x: torch.zeros_like(x) + torch.ones(3),
    "a new tensor": lambda x: x.new_tensor([1.0, 2, 3]) + torch.ones(3),
    "a copy on the CPU": lambda x: x.cpu() + x,
    "stacking": lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    "indexing the CPU": lambda x: torch.ones(3)[x.long()],
    "assignment": lambda x: x.__setitem__(x.long(), torch.ones(3)),
    "numpy": lambda x: x.numpy(),
    "float scatter": lambda x: x.scatter_add(0, x.long(), x),
    "float cumsum": lambda x: x.cumsum(0),
    "integer product": lambda x: x.long() @ x.long(),
    "random numbers": lambda x: torch.rand_like(x),
}
VALID_ACTIONS = {  # with their launch and synchronization counts
    "arithmetic": (lambda x: x * 2 + torch.tensor(1.0), 2, 0),
    "views": (lambda x: x[None, 1:].T.expand(2, 2), 0, 0),
    "a number": (lambda x: float(x.sum()), 1, 1),
    "a list": (lambda x: x.tolist(), 0, 1),
    "a download": (lambda x: x.cpu().numpy(), 0, 1),
    "an upload": (lambda x: torch.ones(3).to(x.device) + x, 2, 1),
    "a mask": (lambda x: x[x > 0], 2, 1),
    "a size": (lambda x: x.nonzero(), 1, 1),
}


@pytest.mark.parametrize("name", INVALID_ACTIONS)
@torch.inference_mode()
def test_error_is_recorded_with_its_line(name):
    with use_fake_gpu() as log:
        INVALID_ACTIONS[name](torch.ones(3, device="cuda"))
    (error,) = log.errors
    assert error.startswith(f"{__name__}:{INVALID_ACTIONS[name].__code__.co_firstlineno}: ")


@pytest.mark.parametrize("name", VALID_ACTIONS)
@pytest.mark.parametrize("inference", [False, True])
def test_valid_code_is_counted_without_errors(name, inference):
    action, launches, synchronizations = VALID_ACTIONS[name]
    with torch.inference_mode(inference), use_fake_gpu() as log:
        x = torch.ones(3, device="cuda")
        log.launches.clear()
        action(x)
    assert (log.errors, log.launches.total(), log.synchronizations.total()) == (set(), launches, synchronizations)


def test_module_moves_to_the_fake_device():
    with use_fake_gpu() as log, torch.no_grad():
        layer = torch.nn.Linear(3, 2).to("cuda")
        assert layer(torch.ones(3, device="cuda")).device == layer.weight.device == torch.device("cuda:0")
    assert not log.errors
