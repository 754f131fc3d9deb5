"""Inputs for a model: a made-up example, or batches of the user's data."""

import inspect
import wave
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch
import transformers

import optap

Batch: TypeAlias = dict[str, torch.Tensor]

_SENTENCE = (
    "The ferry left the harbour shortly after dawn, and by the time the fog had lifted "
    "the passengers could already make out the lighthouse on the far side of the bay."
)
_AUDIO = ("input_features", "input_values")


@attrs.define(slots=False)
class Inputs:
    """Makes the keyword arguments of one model's forward."""

    name: str
    config: Any
    model_class: Any

    def example(self) -> Batch:
        kind = self.model_class.main_input_name
        if kind == "input_ids":
            return self._completed(self._sample_text())
        if kind == "pixel_values":
            return self._completed(self._sample_image())
        if kind in _AUDIO:
            time = np.arange(2 * self._audio_processor.sampling_rate) / self._audio_processor.sampling_rate
            sweep = 0.2 * np.sin(2 * np.pi * (200 + 400 * time) * time)
            return self._completed(self._from_sounds([sweep.astype(np.float32)]))
        raise self._unsupported(f"its input is {kind!r}")

    def batches(self, lines: Sequence[str], batch_size: int, max_length: int) -> list[Batch]:
        kind = self.model_class.main_input_name
        groups = [list(lines[start : start + batch_size]) for start in range(0, len(lines), batch_size)]
        if kind == "pixel_values":
            made = [self._from_images(group) for group in groups]
        elif kind in _AUDIO:
            made = [self._from_sounds([self._read_wav(path) for path in group]) for group in groups]
        elif self._tokenizer is None:
            raise optap.ConfigError(f"hf:{self.name} has no tokenizer, so it cannot read --text.")
        elif self.model_class.can_generate() and not self.config.is_encoder_decoder:
            made = self._packed(lines, batch_size, self._limited(max_length))
        else:
            made = [self._padded(group, self._limited(max_length)) for group in groups]
        return [self._completed(batch) for batch in made]

    def _unsupported(self, reason: str) -> optap.ConfigError:
        return optap.ConfigError(
            f"optap cannot make an input for hf:{self.name}: {reason}. "
            "Write a factory that returns (model, example), and name it as file.py:factory."
        )

    def _completed(self, batch: Batch) -> Batch:
        """Add what the forward needs beside its main input, and drop what it does not take."""
        accepted = inspect.signature(self.model_class.forward).parameters
        rows = len(batch[self.model_class.main_input_name])
        if self.config.is_encoder_decoder and "decoder_input_ids" in accepted:
            names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
            start = next((n for name in names if (n := getattr(self.config, name, None)) is not None), 0)
            text = batch if "input_ids" in batch else self._sample_text()
            ids = text["input_ids"].expand(rows, -1)
            batch["decoder_input_ids"] = torch.cat([torch.full((rows, 1), start), ids[:, :-1]], dim=1)
        elif {"input_ids", "pixel_values"} <= accepted.keys() and not self.model_class.can_generate():
            batch = self._sample_text() | self._sample_image() | batch  # two towers, as in CLIP
        return {name: tensor for name, tensor in batch.items() if name in accepted}

    # Text

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, TypeError):
            return None
        # Where the files are missing, the library builds a tokenizer that knows next to nothing.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            return None
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    def _limited(self, length: int) -> int:
        limits = [getattr(self.config.get_text_config(), "max_position_embeddings", None)]
        limits.append(getattr(self._tokenizer, "model_max_length", None))
        return min([length, *(limit for limit in limits if limit and limit > 0)])

    def _sample_text(self) -> Batch:
        if self._tokenizer is not None:
            return dict(
                self._tokenizer(
                    [_SENTENCE], truncation=True, max_length=self._limited(64), return_tensors="pt"
                )
            )
        vocabulary = self.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (1, self._limited(16)), generator=torch.Generator().manual_seed(0))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _padded(self, lines: list[str], length: int) -> Batch:
        return dict(
            self._tokenizer(lines, padding=True, truncation=True, max_length=length, return_tensors="pt")
        )

    def _packed(self, lines: Sequence[str], batch_size: int, length: int) -> list[Batch]:
        """Running text cut into rows. With no padding, every position counts in a statistic or a KL."""
        ids = torch.tensor(self._tokenizer("\n".join(lines), verbose=False)["input_ids"])
        whole = len(ids) // length * length
        blocks = [*ids[:whole].view(-1, length).split(batch_size), ids[None, whole:]]
        return [{"input_ids": b, "attention_mask": torch.ones_like(b)} for b in blocks if b.numel()]

    # Images

    def _sample_image(self) -> Batch:
        config = getattr(self.config, "vision_config", self.config)
        size = getattr(config, "image_size", None) or 224
        size = (size, size) if isinstance(size, int) else tuple(size)
        # Smooth, as a photograph is: white noise would give activations that no real image does.
        coarse = torch.randn(
            1, getattr(config, "num_channels", 3), 12, 12, generator=torch.Generator().manual_seed(0)
        )
        pixels = torch.nn.functional.interpolate(coarse, size, mode="bicubic")
        if frames := getattr(config, "num_frames", None):
            pixels = pixels[:, None].repeat(1, frames, 1, 1, 1)
        return {"pixel_values": pixels}

    @cached_property
    def _image_processor(self) -> Any:
        # The name at the top of the package is a stub wherever torchvision is missing.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)

    def _from_images(self, paths: list[str]) -> Batch:
        try:
            from PIL import Image
        except ImportError as error:
            raise optap.ConfigError("Reading images needs Pillow: pip install pillow") from error
        images = []
        for path in paths:
            try:
                with Image.open(path) as image:
                    images.append(image.convert("RGB"))
            except OSError as error:
                message = f"hf:{self.name} takes images, so each line of --text must name one: {error}"
                raise optap.ConfigError(message) from error
        return dict(self._image_processor(images, return_tensors="pt"))

    # Speech

    @cached_property
    def _audio_processor(self) -> Any:
        try:
            return transformers.AutoFeatureExtractor.from_pretrained(self.name, trust_remote_code=False)
        except OSError as error:
            raise self._unsupported("it has no preprocessor_config.json") from error

    def _read_wav(self, path: str) -> np.ndarray:
        rate = self._audio_processor.sampling_rate
        try:
            with wave.open(path) as file:
                if (file.getsampwidth(), file.getframerate()) != (2, rate):
                    raise wave.Error(f"it has {8 * file.getsampwidth()} bits at {file.getframerate()} Hz")
                samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
                sound: np.ndarray = samples.reshape(-1, file.getnchannels()).mean(1, np.float32) / 2**15
                return sound
        except (OSError, EOFError, wave.Error) as error:
            raise optap.ConfigError(
                f"hf:{self.name} takes sound, so each line of --text must name a 16-bit WAV file "
                f"at {rate} Hz. {path}: {error}"
            ) from error

    def _from_sounds(self, sounds: list[np.ndarray]) -> Batch:
        processor = self._audio_processor
        # Whisper's pads to a fixed length by itself, and must be left to.
        padding = {} if hasattr(processor, "n_samples") else {"padding": True}
        return dict(processor(sounds, sampling_rate=processor.sampling_rate, return_tensors="pt", **padding))
