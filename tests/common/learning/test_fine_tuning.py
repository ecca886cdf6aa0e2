"""The two examples, on small models that are made here."""

import pandas as pd
import pytest
import safetensors.torch
import torch

from common.learning.module_state import state_of
from study import predict

HEAD = {"name": "examples/finetune_images.py:Head", "backbone": "test_resnet", "pretrained": False}


@pytest.mark.threaded
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_only_the_head_travels_and_is_attacked_and_the_backbone_is_held_once(tiny, setting):
    run = tiny.played(setting, model=HEAD | {"size": 32}, rounds=1, attack="gaussian")
    model = run.task.model
    before, after = model.state_dict(model.initial), model.state_dict(run.models[0])
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    head = sum(before[name].numel() for name in changed)
    assert changed == ["head.1.weight", "head.1.bias"] and run.models.shape == (8, head)
    assert run.state.bytes_sent.sum() == 4 * head * {"fl": 18, "dl": 72}[setting]
    copies = [state_of(it.module)["backbone.conv1.0.weight"] for it in model.fast.copies.values()]
    assert len(copies) > 1 and len({weight.data_ptr() for weight in copies}) == 1


def test_lora_learns_from_a_text_column_and_its_saved_model_predicts(tiny, tmp_path):
    import transformers  # slow, so only the worker that runs this pays

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "food", ","]
    encoder = tmp_path / "encoder"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    transformers.BertModel(config).save_pretrained(encoder)
    (encoder / "vocab.txt").write_text("\n".join(words))
    moods = ["good", "bad"] * 30
    texts = [f"{'very, ' * (row % 3)}{mood}\nfood" for row, mood in enumerate(moods)]
    pd.DataFrame({"id": range(60), "review": texts, "mood": moods}).to_csv(tmp_path / "t.csv")
    table = {"name": "table", "path": str(tmp_path / "t.csv"), "label": "mood", "max_tokens": 8}

    result = tiny.run(
        "dl",
        model={"name": "examples/finetune_text.py:LoRA", "encoder": str(encoder), "rank": 2},
        dataset=table | {"document": "Review", "tokenizer": str(encoder)},
        train={"optimizer": "adam", "lr": 0.05},
        partition="iid",
        nodes=3,
        rounds=15,
        save_models=True,
    )
    sent = 2 * (2 * 16 * 2) + 2 * 17  # two adapters, and the head
    assert result.summary["bytes_total"] == 15 * 2 * 4 * sent and result.summary["score_mean"] == 1
    saved = safetensors.torch.load_file(result.folder / "models" / "node-0.safetensors")
    adapters = [tensor for name, tensor in saved.items() if "lora_B" in name]
    assert len(adapters) == 2 and all(map(torch.any, adapters))
    new = pd.DataFrame({"review": ["very bad food", "good food"]})
    assert predict(result, new, node=0).prediction.tolist() == ["bad", "good"]
