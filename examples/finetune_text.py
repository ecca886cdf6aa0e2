"""LoRA on a frozen text encoder from Hugging Face. Only the adapters and the head train.

pip install '.[finetune]'
python examples/docstrings.py
python -m dl.main --config-dir examples --config-name finetune_text
"""

import peft
import transformers
from torch import nn

transformers.logging.disable_progress_bar()


class LoRA(nn.Module):
    def __init__(self, classes, encoder: str, rank: int = 4):
        super().__init__()
        frozen = transformers.AutoModel.from_pretrained(encoder)
        adapters = peft.LoraConfig(r=rank, target_modules=["query", "value"])
        self.padding = frozen.config.pad_token_id
        self.encoder = peft.get_peft_model(frozen, adapters).eval()
        self.head = nn.Linear(frozen.config.hidden_size, classes)

    def train(self, mode=True):
        """Without the encoder's dropout, a step is faster and less noisy."""
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, tokens):
        words = tokens != self.padding
        states = self.encoder(input_ids=tokens, attention_mask=words).last_hidden_state
        return self.head((states * words[:, :, None]).sum(1) / words.sum(1, keepdim=True))
