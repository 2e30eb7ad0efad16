"""The local backend's worker side, against transformers' own results on real small models."""

import pytest

from nightmill import RowError, weights_folder

PROMPTS = [
    "Is ice cold? Answer yes or no.",
    "Translate to German: The old house by the river has a small green door.",
    "Name a colour.",
]
T5, CHAT = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def items(prompts, seeds=(0, 0, 0)):
    return [[[{"role": "user", "content": text}], seed] for text, seed in zip(prompts, seeds, strict=False)]


def loaded(name):
    import torch

    from nightmill.backends.local_model import load

    model = load("cpu", name, "float32")
    return model, torch.inference_mode()(model.__call__)


@pytest.fixture(scope="module")
def t5():
    return loaded(T5)


@pytest.fixture(scope="module")
def chat():
    return loaded(CHAT)


def test_first_token_shortcut_gives_the_log_probabilities_of_plain_transformers(t5):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model, predict = t5
    reference = AutoModelForSeq2SeqLM.from_pretrained(weights_folder(T5))
    replies = predict(items(PROMPTS), max_completion_tokens=1, logprobs=True, top_logprobs=5)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        inputs = model.tokenizer(prompt, return_tensors="pt")
        with torch.inference_mode():
            top = (
                reference(**inputs, decoder_input_ids=torch.tensor([[0]]))
                .logits[0, 0]
                .log_softmax(-1)
                .topk(5)
            )
        listed = reply["logprobs"][0]["top_logprobs"]
        assert [entry["token"] for entry in listed] == [model.tokenizer.decode([i]) for i in top.indices]
        assert [entry["logprob"] for entry in listed] == pytest.approx(top.values.tolist(), abs=1e-3)
        assert (reply["input_tokens"], reply["output_tokens"]) == (inputs["input_ids"].shape[1], 1)


@pytest.mark.parametrize("kind", ["t5", "chat"])
def test_a_batch_decodes_as_generate_does_one_prompt_at_a_time(kind, request):
    model, predict = request.getfixturevalue(kind)
    replies = predict(items(PROMPTS), max_completion_tokens=6)
    for (messages, _), reply in zip(items(PROMPTS), replies, strict=True):
        if kind == "chat":
            inputs = model.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = model.tokenizer(messages[0]["content"], return_tensors="pt")
        start = inputs["input_ids"].shape[1] if kind == "chat" else 1
        tokens = model.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, start:]
        assert reply["text"] == model.tokenizer.decode(tokens, skip_special_tokens=True)
        assert reply["output_tokens"] == len(tokens)
        assert reply["finish_reason"] == ("stop" if tokens[-1] == model.tokenizer.eos_token_id else "length")


def test_a_draw_depends_on_its_seed_and_not_on_its_batch(t5):
    _, predict = t5
    sampling = {"temperature": 1.5, "top_p": 0.95, "max_completion_tokens": 5}
    together = predict(items([PROMPTS[2], PROMPTS[1], PROMPTS[2]], (1, 2, 3)), **sampling)
    assert predict(items([PROMPTS[2]], (3,)), **sampling) == together[2:]
    assert together[0]["text"] != together[2]["text"]


def test_a_tiny_top_p_is_greedy_and_a_stop_string_cuts_the_text(t5):
    _, predict = t5
    (greedy,) = predict(items(PROMPTS[1:2]), max_completion_tokens=8)
    assert predict(items(PROMPTS[1:2], (7,)), max_completion_tokens=8, temperature=2, top_p=0) == [greedy]
    word = greedy["text"].split()[2]
    (stopped,) = predict(items(PROMPTS[1:2]), max_completion_tokens=8, stop=word)
    assert (stopped["text"], stopped["finish_reason"]) == (greedy["text"].partition(word)[0], "stop")


def test_what_the_model_cannot_read_is_an_error_and_is_never_cut(t5):
    _, predict = t5
    with pytest.raises(RowError, match="3001 tokens"):
        predict(items(["word " * 3000]))
    with pytest.raises(RowError, match="text only"):
        predict([[[{"role": "user", "content": [{"type": "image_url"}]}], 0]])
