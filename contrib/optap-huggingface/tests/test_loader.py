import subprocess
import sys
import wave

import pytest
import torch
import transformers

import optap
from optap_plugins.cli.models import ModelSource, call_model, load_model

LINES = ["The first line is the longest line of them all.", "A second one.", "The third."]
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("\n".join(LINES))
    return path


def saved(model, folder):
    model.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.slow
def test_finding_the_plugin_does_not_import_transformers():
    code = "import optap, sys; print(optap.plugins.names('model_loader'), 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['hf'] False"


def test_a_folder_loads_as_its_own_class_in_float32_for_evaluation(tmp_path):
    original = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **TOWER))
    spec = saved(original.bfloat16(), tmp_path)
    model, example = load_model(spec)
    assert (type(model), model.dtype, model.training) == (type(original), torch.float32, False)
    assert example["input_ids"].unique().numel() > 5
    assert torch.equal(call_model(model, example).logits, original.float().eval()(**example).logits)
    assert load_model(spec, dtype=torch.float16)[0].dtype == torch.float16


def test_a_model_with_two_towers_gets_text_and_an_image(tmp_path):
    vision = {**TOWER, "image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=TOWER, vision_config=vision)
    model, example = load_model(saved(transformers.CLIPModel(config), tmp_path), dtype=torch.bfloat16)
    assert example["pixel_values"].shape == (1, 3, 16, 16)
    assert call_model(model, example).logits_per_image.dtype == torch.bfloat16


def test_a_model_too_large_to_load_runs_on_the_meta_device_from_its_config_alone(tmp_path):
    sizes = {"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 2}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    model, example = load_model(f"hf:{tmp_path}", meta=True)
    assert model.num_parameters() > 100e9
    assert call_model(model, example).logits.shape == (1, 16, 32000)


def test_what_cannot_be_loaded_is_a_config_error(tmp_path, text):
    with pytest.raises(optap.ConfigError, match="no model that transformers can load"):
        load_model(f"hf:{tmp_path}")
    spec = saved(transformers.BertModel(transformers.BertConfig(vocab_size=20, **TOWER)), tmp_path)
    with pytest.raises(optap.ConfigError, match="has no tokenizer"):
        ModelSource(spec, text=text).load()


def test_code_that_comes_with_a_model_never_runs(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(optap.ConfigError, match="write a factory"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("distilbert/distilgpt2", 50257),
        ("google-t5/t5-small", 32128),
        ("microsoft/resnet-50", 1000),
        ("openai/whisper-tiny", 51865),
    ],
)
def test_the_example_runs_with_weights_and_without(name, classes):
    with torch.no_grad():
        output = call_model(*load_model(f"hf:{name}"))
        on_meta = call_model(*load_model(f"hf:{name}", meta=True))
    assert all(isinstance(value, torch.Tensor) for value in output.values())
    assert output.logits.shape[-1] == classes and output.logits.isfinite().all()
    assert on_meta.logits.is_meta and on_meta.logits.shape == output.logits.shape


@pytest.mark.pretrained
def test_a_language_model_gets_all_the_text_with_no_padding(text):
    name = "distilbert/distilgpt2"
    batches = ModelSource(f"hf:{name}", text=text, batch_size=2, max_length=6).load().batches
    assert [tuple(batch["input_ids"].shape) for batch in batches] == [(2, 6), (1, 6), (1, 2)]
    ids = torch.cat([batch["input_ids"].flatten() for batch in batches])
    assert transformers.AutoTokenizer.from_pretrained(name).decode(ids) == "\n".join(LINES)


@pytest.mark.pretrained
def test_an_encoder_gets_one_line_a_row(text):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    loaded = ModelSource(f"hf:{name}", text=text, batch_size=2).load()
    decode = transformers.AutoTokenizer.from_pretrained(name).batch_decode
    rows = [decode(batch["input_ids"], skip_special_tokens=True) for batch in loaded.batches]
    assert rows == [[LINES[0].lower(), LINES[1].lower()], [LINES[2].lower()]]
    assert loaded.example["attention_mask"].sum(1).tolist() == [13, 6]


@pytest.mark.pretrained
def test_a_vision_model_gets_the_images_that_the_lines_name(tmp_path, text):
    image = pytest.importorskip("PIL.Image")
    with pytest.raises(optap.ConfigError, match="each line of --text must name one"):
        ModelSource("hf:microsoft/resnet-50", text=text).load()
    image.new("RGB", (300, 200), (255, 0, 0)).save(tmp_path / "red.png")
    text.write_text(f"{tmp_path / 'red.png'}\n" * 2)
    pixels = ModelSource("hf:microsoft/resnet-50", text=text).load().example["pixel_values"]
    assert pixels.shape == (2, 3, 224, 224)
    assert pixels[0, 0].mean().item() == pytest.approx((1 - 0.485) / 0.229, rel=1e-4)  # ImageNet's red


@pytest.mark.pretrained
def test_a_speech_model_gets_the_sounds_that_the_lines_name(tmp_path, text):
    samples = (torch.arange(8000).mul(0.2).sin() * 9000).short()
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.numpy().tobytes())
    text.write_text(f"{tmp_path / 'tone.wav'}\n")
    features = ModelSource("hf:openai/whisper-tiny", text=text).load().example["input_features"]
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    expected = extractor((samples / 32768).numpy(), sampling_rate=16000, return_tensors="pt").input_features
    assert torch.equal(features, expected)
