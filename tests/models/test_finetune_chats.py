"""`examples/finetune.py` on chats, with a small random model whose tokens are characters."""

import json
import string

import numpy as np
import pytest

from tests.models import tiny
from tests.models.test_finetune import finetune, held_out, losses, run, tokenizers
from tests.models.tiny import torch, transformers

chats = finetune.chats
TURN = "<s>{{ m.role[0] }}:{{ m.content }}</s>\n"
OPENING = "{% if add_generation_prompt %}<s>a:{% endif %}"
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}" + OPENING
# It drops the reasoning of earlier answers, as Qwen3's does.
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
MARKED = PLAIN.replace(
    "{{ m.content }}</s>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{{ '' }}",
)


def tokenizer(template=PLAIN):
    letters = ["<pad>", "</s>", "<s>", *string.ascii_lowercase, *string.digits, *":| \n"]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    raw.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def documents(lines, template=PLAIN):
    loaded, text = tokenizer(template), "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    return chats.tokenize_chats("f", chats.read_chats("f", text), loaded, loaded.backend_tokenizer)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "OlmoForCausalLM"])
def test_the_losses_are_pytorchs_on_the_answers_of_each_chat_alone(
    architecture, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(tiny.SMALL, "olmo", tiny.SMALL["llama"])
    monkeypatch.setattr(finetune.fn.models, "generate", lambda model, params, ids, *_, **__: np.array(ids))
    reference = tiny.make(architecture, tmp_path / "model", num_hidden_layers=1)
    tokenizer().save_pretrained(tmp_path / "model")
    found = [chat("hi", "yes"), chat("a", "b", "c", "dd"), chat("q", "r"), chat("why", "so", "eh", "no")]
    (tmp_path / "chats.jsonl").write_text("\r\n".join(map(json.dumps, found)), "utf-8-sig")
    rows = 2 if architecture == "LlamaForCausalLM" else 3
    options = ["--length", 32, "--batch", rows, "--steps", 2, "--lr", 0.01, "--out", tmp_path / "out"]
    output = run(capsys, tmp_path / "model", tmp_path / "chats.jsonl", *options)

    def loss(part):
        total = count = 0
        for one in part:
            made = tokenizer(MARKED).apply_chat_template(
                one["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
            )
            ids, mask = made["input_ids"], made["assistant_masks"]
            total += reference(ids, labels=ids.where(mask == 1, -100)).loss * mask.sum()
            count += mask.sum()
        return total / count

    before, want, opt = loss(found[3:]).item(), [], torch.optim.AdamW(reference.parameters(), lr=0.01)
    for _ in range(2):
        opt.zero_grad()
        (value := loss(found[:3])).backward()
        opt.step()
        want.append(value.item())
    np.testing.assert_allclose(list(losses(output).values()), want, atol=1e-3)
    np.testing.assert_allclose(held_out(output), [before, loss(found[3:]).item()], atol=1e-3)
    assert "4 chats, with 11 tokens of answers" in output and output.endswith("Sample:\nu:why\na:\n")


@pytest.mark.parametrize(
    ("template", "line", "want"),
    [
        (PLAIN, chat("q", "x|y", "r", "z"), ["x|y</s>z</s>"]),
        (PLAIN, chat("q", "y", "r", "z", weight=0), ["y</s>"]),
        (FORGETFUL, chat("q", "x|y", "r", "w|z"), ["x|y</s>", "w|z</s>"]),
        (PLAIN.replace("<s>a:", "<s>a:think"), chat("q", "y"), ["y</s>"]),
    ],
)
def test_each_answer_is_learned_once_with_its_end(template, line, want):
    labels = [[label for label in one.labels if label >= 0] for one in documents([line], template)]
    assert tokenizer().batch_decode(labels) == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not JSON at column 15"),
        ({"conversations": []}, "expected a chat such as"),
        (chat("q", "y", role="gpt"), "message 2 has the role 'gpt'"),
        (chat("q", 42), "message 2 needs a string"),
        (chat("q", " "), "message 2 is an empty answer"),
        (chat("q", "y", weight=0.5), "message 2 has the weight 0.5"),
        (chat("q"), "the chat has no answer"),
        (chat("q", "\ud83d"), ".* half of a character"),
        (chat("q", "no"), "the model's chat template cannot write this chat: refused"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(line, message):
    template = "{% if messages[-1].content == 'no' %}{{ raise_exception('refused') }}{% endif %}" + PLAIN
    good = json.dumps(chat("a\u2028b", "c"), ensure_ascii=False)
    with pytest.raises(SystemExit, match=f"^f, line 3: {message}"):
        documents([good, "", line, good], template)


def test_a_template_that_moves_the_prompt_is_refused():
    with pytest.raises(SystemExit, match="what follows its prompt"):
        documents([chat("q", "y")], "{{ messages | length }}" + PLAIN)


def test_a_long_chat_is_never_cut():
    found = documents([chat("q", "y"), chat("q", "y" * 20)])
    with pytest.raises(SystemExit, match=r"line 2: 31 tokens .* --length 31"):
        chats.fitting("f", found, 16, skip_long=False)
    assert chats.fitting("f", found, 16, skip_long=True) == found[:1]


def test_packing_keeps_every_chat_whole_and_wastes_little():
    sizes = np.random.default_rng(0).integers(2, 33, 200)
    found = [chats.Document(i, [i] * size, [-100] + [i] * (size - 1)) for i, size in enumerate(sizes, 1)]
    rows = chats.pack_chats(found, 32)
    for one in found:
        own = rows["input_ids"] == one.line
        assert rows["position_ids"][own].tolist() == list(range(len(one.ids)))
        assert rows["labels"][own].tolist() == one.labels and own.any(1).sum() == 1
    assert (rows["labels"][rows["input_ids"] == 0] == -100).all() and (rows["input_ids"] > 0).mean() > 0.95
    assert (rows["attention_mask"] == (rows["input_ids"] > 0)).all()
