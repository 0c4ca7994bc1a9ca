"""Conversations, chat templates of each style, and a small chat model."""

import json
import random

from tests.checkpoints.huggingface.peers import save_peer, save_tokenizer

_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.endswith('</result>') %}{% set ns.last = loop.index0 %}{% endif %}"
    "{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

# « and » stand where a turn's loss begins and ends. They are taken out for Turnout, and give the expected spans.
TEMPLATES = {
    "headers": _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n{{ '«' if m.role == 'assistant' }}"
    "{{ m.content }}" + _CALLS + "<|end|>{{ '»' if m.role == 'assistant' }}\n{% endfor %}" + _PROMPT,
    "trims, with a start token": "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ '«' if m.role == 'assistant' }}{{ m.content | trim }}<|end|>{{ '»' if m.role == 'assistant' }}{% endfor %}"
    + _PROMPT,
    "thinks only in the last turns": _LAST_QUESTION + "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}«{% if loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    + _CALLS
    + "<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + _PROMPT,
    "prompts with what turns lack": "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>«{{ m.content }}"
    "{{ eos_token }}»{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|bot|><thought>\n{% endif %}",
    "moves the system turn": "{% set said = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% set last = said | selectattr('role', 'eq', 'user') | list | last %}{% for m in said %}"
    "{% if m.role == 'assistant' %}«{{ ' ' + m.content + eos_token }}»{% else %}[ASK] "
    "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }} [/ASK]{% endif %}{% endfor %}",
    "has no special tokens": "{% for m in messages %}### {{ m.role }}:{{ '«' if m.role == 'assistant' }}"
    "{{ ' ' + m.content + '\n\n' }}{{ '»' if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant:{% endif %}",
    "marks its turns": "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}«{{ m.content }}<|end|>»{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + _PROMPT,
    "counts characters": "{% for m in messages %}{% if m.role == 'assistant' %}<|start|>assistant\n«{{ m.content }}"
    "<|end|>»{% else %}<|start|>{{ m.content | length }}\n{{ m.content }}<|end|>{% endif %}{% endfor %}" + _PROMPT,
}
_WORDS = ["the", "train", "takes", "a", "turnout", "café", "線路", "<b>", "42", "stops.\n", "assistant"]


def template(style="headers"):
    return TEMPLATES[style].replace("«", "").replace("»", "")


def conversations(count, seed=0, most_words=6):
    draw = random.Random(seed)

    def said(role):
        return {"role": role, "content": " ".join(draw.choices(_WORDS, k=draw.randint(1, most_words)))}

    return [
        [*[said("system")] * (draw.random() < 0.3), *map(said, ["user", "assistant"] * draw.randint(1, 3))]
        for _ in range(count)
    ]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def save_chat_tokenizer(folder, style="headers"):
    tokenizer = save_tokenizer(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>", "<|bot|>", "<|user|>"]})
    tokenizer.chat_template = template(style)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chat_model(folder, family="llama", **settings):
    tokenizer = save_chat_tokenizer(folder)
    return save_peer(folder, family, vocab_size=len(tokenizer), **settings), tokenizer


def labeled(tokenizer, messages, style="headers", **variables):
    """Transformers' ids, and whether each has a loss: from the marks in the template, and character offsets."""
    marked = tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[style], tokenize=False, **variables)
    text, inside, trained = "", False, []
    for character in marked:
        if character in "«»":
            inside = character == "«"
        else:
            text, trained = text + character, [*trained, inside]
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert encoded.input_ids == tokenizer.apply_chat_template(messages, return_dict=False, **variables)
    return encoded.input_ids, [trained[stop - 1] for _, stop in encoded.offset_mapping]
