"""A tap for the length of ``Trainer.train``."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import optap
from optap_plugins.capture import load_tensors, save_tensors

_STATE = "optap.safetensors"


class OptapCallback(TrainerCallback):
    """Taps the Trainer's model while it trains. A record's step is the ``global_step`` before it.

    Args:
        config: As for `optap.attach`.
        out: The run folder. Default: ``optap`` in the Trainer's ``output_dir``.
        resume: Continue the run in that folder. Resuming from a checkpoint implies it.
    """

    def __init__(
        self, config: Any, *, out: str | os.PathLike[str] | None = None, resume: bool = False
    ) -> None:
        self.tap: optap.Tap | None = None
        """The tap of the running or the last training."""
        self._config = config
        self._out = out
        self._resume = resume

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The Trainer tells no callback of a failure, and may start again after one.
        is_retry = self.tap is not None
        if self.tap is not None:
            self.tap.__exit__(RuntimeError)
        self.tap = tap = optap.attach(
            kwargs["model"],
            self._config,
            out=self._out or Path(args.output_dir or ".", "optap"),
            resume=self._resume or is_retry or state.global_step > 0,
        )
        if state.global_step:
            file = _state_file(args, state)
            tap.load_state_dict(
                {**(_load(file) if file.exists() else tap.state_dict()), "step": state.global_step}
            )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.tap is not None:
            self.tap.step()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        file = _state_file(args, state)
        if self.tap is not None and args.should_save and file.parent.is_dir():
            _save(self.tap.state_dict(), file)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.tap is not None:
            self.tap.detach()


def _state_file(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or ".", f"checkpoint-{state.global_step}", _STATE)


def _save(state: dict[str, Any], file: Path) -> None:
    """Tensors as tensors and the rest as JSON beside them, so that loading runs no pickle."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, torch.Tensor):
            raise optap.PluginError(
                f"A feature's state holds a {type(value).__name__}: no tensor, and no JSON."
            )
        tensors[name := str(len(tensors))] = value
        return {_STATE: name}

    text = json.dumps(state, default=set_aside)
    save_tensors(file, tensors, {"state": text})


def _load(file: Path) -> dict[str, Any]:
    tensors, metadata = load_tensors(file)

    def put_back(item: dict[str, Any]) -> Any:
        return tensors[item[_STATE]] if _STATE in item else item

    state: dict[str, Any] = json.loads(metadata["state"], object_hook=put_back)
    return state
