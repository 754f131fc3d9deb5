import pytest
import torch
import transformers

import optap
from optap_huggingface import OptapCallback

pytest.importorskip("accelerate")

HEAD = {"use": "stats", "select": "lm_head", "tensors": ["activation"], "stats": ["l1_norm"]}
DELAYED = {"use": "fake_quant", "select": "*.mlp", "format": {"name": "fp8_e4m3", "scaling": "delayed"}}


def trainer(folder, *callbacks, per_device_train_batch_size=2, dropout=0.1):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = dropout
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 8))]
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=4,
        per_device_train_batch_size=per_device_train_batch_size,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        save_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, args, train_dataset=data, callbacks=list(callbacks))


def test_a_step_holds_the_micro_batches_of_one_optimizer_step_and_training_is_unchanged(tmp_path):
    plain, seen = trainer(tmp_path / "plain"), []
    plain.model.lm_head.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].double().abs().sum().item())
    )
    plain.train()
    tapped = trainer(tmp_path / "tapped", OptapCallback({"features": [HEAD]}))
    tapped.train()

    records = list(optap.read_records(tmp_path / "tapped" / "optap"))
    assert [record["step"] for record in records] == [0, 1, 2, 3]
    expected = [seen[index] + seen[index + 1] for index in (0, 2, 4, 6)]
    assert [record["values"]["l1_norm"] for record in records] == pytest.approx(expected, rel=1e-6)
    assert torch.equal(tapped.model.lm_head.weight, plain.model.lm_head.weight)
    assert "forward" not in vars(tapped.model.lm_head)


def test_resuming_goes_on_with_the_checkpoints_step_and_scaling_history(tmp_path):
    config = {"features": [HEAD, DELAYED]}
    whole = trainer(tmp_path, first := OptapCallback(config))
    whole.train()
    resumed = trainer(tmp_path, second := OptapCallback(config))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))

    assert second.tap.records == first.tap.records[2:]
    assert torch.equal(resumed.model.lm_head.weight, whole.model.lm_head.weight)


def test_the_replicas_of_data_parallel_are_recorded(tmp_path, monkeypatch):
    # With several GPUs in one process, the Trainer makes batches that many times as large, and splits them.
    data_parallel = pytest.importorskip("data_parallel", reason="it is among optap's own tests")
    callbacks = [OptapCallback({"features": [HEAD]}) for _ in range(2)]
    plain = trainer(tmp_path / "plain", callbacks[0], per_device_train_batch_size=4, dropout=0)
    plain.train()
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    monkeypatch.setattr(torch.nn, "DataParallel", data_parallel.over("cpu", "cpu"))
    parallel = trainer(tmp_path / "parallel", callbacks[1], dropout=0)
    parallel.train()
    assert isinstance(parallel.model_wrapped, torch.nn.DataParallel)
    expected, found = ([r["values"]["l1_norm"] for r in callback.tap.records] for callback in callbacks)
    assert len(found) == 4 and found == pytest.approx(expected, rel=1e-3)


def test_a_wrong_selector_stops_training_before_it_starts(tmp_path):
    training = trainer(tmp_path, OptapCallback({"features": [{**HEAD, "select": "lm_haed"}]}))
    with pytest.raises(optap.ConfigError, match="Nearest: 'lm_head'"):
        training.train()
    assert training.state.global_step == 0
