"""Tiny Hugging Face models with random weights, so that no test downloads one."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["good", "fine", "bad", "poor", "film", "book", "the", "a", "was", "NA", "one", "two", "three", "four"]
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[END]", *WORDS])}


def save(model, folder, template):
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 2), ("[END]", 3)])
    backend.enable_padding(length=30)  # as some published tokenizers do
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[END]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def save_encoder(folder, dropout=0.0):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=128,
        initializer_range=0.1,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return save(transformers.BertModel(config), folder, "[CLS] $A [END]")


CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}[CLS] the film was fine [TURN] {% endif %}"
    "{% for m in messages %}{{ {'system': '[CLS]', 'user': '[USER]', 'assistant': '[BOT]'}[m.role] }} "
    "{{ m.content }} [TURN] NA {% endfor %}{{ '[BOT] ' if add_generation_prompt }}"
)


def save_chat(folder, template=CHAT_TEMPLATE, dropout=0.0):
    """A Llama whose turns end with another token than its texts, and with a word after that token."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY) + 3,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=96,
        initializer_range=0.3,
        attention_dropout=dropout,
        eos_token_id=3,
    )
    save(transformers.LlamaForCausalLM(config), folder, "$A")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[USER]", "[BOT]", "[TURN]"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def save_causal(folder, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(VOCABULARY), "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 96}
    noise = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **noise, bos_token_id=3, eos_token_id=3)
    return save(transformers.GPT2LMHeadModel(config), folder, "$A")
