import json

import pytest
import transformers

from dist_convert import Refusal, convert
from tests.support.models import change_json, read_json

ALL = "{% for m in messages %}"
CHATML = ALL + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
TEMPLATES = {
    "default": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + CHATML,
    "headers": (
        "{{ bos_token }}{% if messages[0].role != 'system' %}<|h|>system<|/h|>\n\n<|eot|>{% endif %}"
        + ALL + "<|h|>{{ m.role }}<|/h|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}<|h|>assistant<|/h|>\n\n"
    ),
    "turns": (
        "{{ bos_token }}" + NO_SYSTEM + ALL
        + "<start>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}<end>\n{% endfor %}<start>model\n"
    ),
    "instructions": (
        "{{ bos_token }}" + NO_SYSTEM + ALL + "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}  # fmt: skip
CHAT = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(["a b", "c", "d?"])]


def derive(source, out, template, **options):
    change_json(source, "tokenizer_config.json", chat_template=template)
    convert(source, out, to="mlc", quantization="q0f16", **options)
    return read_json(out, "mlc-chat-config.json")["conv_template"]


def as_mlc_renders(template, messages):
    system = messages[0]["content"] if messages[0]["role"] == "system" else template["system_message"]
    pieces = [template["system_template"].replace("{system_message}", system)]
    for i, message in enumerate(message for message in messages if message["role"] != "system"):
        bare = i == 0 and pieces[0] and not template["add_role_after_system_message"]
        pieces += [] if bare else [template["roles"][message["role"]], template["role_content_sep"]]
        content = template["role_templates"][message["role"]].replace(
            f"{{{message['role']}_message}}", message["content"]
        )
        pieces += [content, (template["seps"] * 2)[message["role"] == "assistant"]]
    prefix = "<s>" if template["system_prefix_token_ids"] == [1] else ""
    return prefix + "".join(pieces) + template["roles"]["assistant"] + template["role_empty_sep"]


def as_transformers_renders(source, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_derived_template_renders_the_same_prompt(tiny_copy, out, name):
    template = derive(tiny_copy, out, TEMPLATES[name])
    with_system = [] if NO_SYSTEM in TEMPLATES[name] else [[{"role": "system", "content": "Hush."}, *CHAT]]
    for messages in (CHAT[:1], CHAT, *with_system):
        assert as_mlc_renders(template, messages) == as_transformers_renders(tiny_copy, messages)
    assert 2 in template["stop_token_ids"]


def test_template_without_a_default_system_turn_asks_for_one(tiny_copy, out):
    with pytest.raises(Refusal, match="--system-message"):
        derive(tiny_copy, out, CHATML)
    template = derive(tiny_copy, out, CHATML, system_message="Hush.")
    assert as_mlc_renders(template, CHAT) == as_transformers_renders(
        tiny_copy, [{"role": "system", "content": "Hush."}, *CHAT]
    )
    assert template["seps"] == ["<|im_end|>\n"]


@pytest.mark.parametrize(
    "template",
    [
        NO_SYSTEM + ALL + "{{ loop.index }}. {{ m.content }}\n{% endfor %}",
        "{{ messages[-1].content }}",
        "{{ strftime_now('%Y') }}" + TEMPLATES["default"],
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_what_cannot_be_derived_is_asked_for(tiny_copy, tmp_path, out, template):
    with pytest.raises(Refusal, match="--conv-template"):
        derive(tiny_copy, out, template)
    (tmp_path / "given.json").write_text(json.dumps({"roles": {"user": "U", "assistant": "A"}, "seps": ["\n"]}))
    assert derive(tiny_copy, out, template, conv_template=tmp_path / "given.json")["roles"]["user"] == "U"


def test_base_model_gets_a_completion_template(tiny_copy, out):
    assert as_mlc_renders(derive(tiny_copy, out, None), CHAT[:1]) == "a b"
