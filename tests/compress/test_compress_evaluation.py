"""Windows of tokens, perplexity and zero-shot tasks."""

import gzip
import json
import math
import sys

import datasets
import pytest
import torch
from tiny_models import (
    TINY_SETTINGS,
    create_model,
    create_tokenizer,
    generate_text,
    generate_tokens,
    save_model,
)
from transformers import AutoModelForCausalLM

from lightloom.compress import PRESETS, TASKS, RunError, evaluate
from lightloom.compress._tokens import find_bos_tokens, split_windows, tokenize_text
from lightloom.data import DataError


def test_endless_text_is_read_only_as_far_as_needed():
    endless_text = iter(lambda: "b c\n", None)
    assert tokenize_text(endless_text, create_tokenizer(), 5).tolist() == [3, 4, 3, 4, 3]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, []),
        ("$A </s>", []),
        ("</s> $A", [1]),
        ("</s> $A </s>", [1]),
        ("<unk> </s> $A", [0, 1]),
    ],
)
@pytest.mark.parametrize("text", ["a b", "</s> a", "?"])
def test_bos_tokens_are_those_that_the_tokenizer_adds(template, expected, text):
    tokenizer = create_tokenizer(template=template)
    assert find_bos_tokens(tokenizer, tokenize_text([text], tokenizer)) == expected


def test_every_window_starts_with_bos_and_validation_is_disjoint():
    settings = PRESETS["tuned"].changed(**TINY_SETTINGS)
    # Token 0 is the BOS, and each other token is its position in the text.
    split = split_windows(torch.arange(1500), [0], settings, create_model().config, 80, 1)
    fitted_windows = [split.sensitivity, split.calibration, split.training]
    assert [windows.shape for windows in fitted_windows] == [(4, 32), (8, 32), (8, 16)]
    for windows in (*fitted_windows, split.validation):
        assert (windows[:, 0] == 0).all()
        assert (windows[:, 1:].diff() == 1).all()
        assert windows[:, 1:].min() > 0
    assert split.validation[:, 1:].flatten().tolist() == list(range(1438, 1500))
    assert all(windows.max() < 1438 for windows in fitted_windows)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_perplexity_is_that_of_disjoint_whole_windows(model_type, text_path, tmp_path):
    directory = save_model(tmp_path, model_type)
    windows = generate_tokens()[:1408].view(-1, 128)
    loss = AutoModelForCausalLM.from_pretrained(directory)(windows, labels=windows).loss
    result = evaluate(directory, text_path)
    assert result.perplexity == pytest.approx(loss.exp().item(), rel=1e-5)
    assert (result.tokens, result.window) == (1408, 128)


@pytest.mark.parametrize(("template", "bos_tokens"), [("</s> $A", [1]), ("<unk> </s> $A", [0, 1])])
def test_every_scored_window_starts_with_bos(template, bos_tokens, tmp_path):
    directory = save_model(tmp_path, template=template)
    texts = generate_tokens()[:95].unfold(0, 32 - len(bos_tokens), 32 - len(bos_tokens))
    windows = torch.cat([torch.tensor([bos_tokens] * 3), texts], 1)
    labels = windows.clone()
    labels[:, : len(bos_tokens)] = -100
    loss = create_model()(windows, labels=labels).loss
    result = evaluate(directory, [generate_text(95)], window=32)
    assert result.perplexity == pytest.approx(loss.exp().item(), rel=1e-5)
    assert (result.tokens, result.window, result.bos) == (96, 32, "window")


def test_published_protocol_starts_only_the_text_with_bos(tmp_path):
    directory = save_model(tmp_path, template="</s> $A")
    windows = torch.cat([torch.tensor([1]), generate_tokens()[:95]]).view(3, 32)
    loss = create_model()(windows, labels=windows).loss
    result = evaluate(directory, [generate_text(95)], window=32, bos="text")
    assert result.perplexity == pytest.approx(loss.exp().item(), rel=1e-5)
    assert result.bos == "text"


def test_shortest_text_and_window_with_bos(tmp_path):
    directory = save_model(tmp_path, template="<unk> </s> $A")
    expected = -create_model()(torch.tensor([[0, 1]])).logits[0, 1].log_softmax(0)[2].item()
    assert math.log(evaluate(directory, ["a"]).perplexity) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(RunError, match="at least 3 tokens, got 2"):
        evaluate(directory, [" "])
    with pytest.raises(RunError, match="longer than the tokenizer's 2 BOS tokens"):
        evaluate(directory, ["a b c"], window=2)


def write_records(path, records):
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))


def build_questions(answer):
    """Build one question of each task, by the name of its file, whose answer has this index."""
    endings = ["b", "c"]
    choices = {"text": endings, "label": ["A", "B"]}
    return {
        "arc_easy-test": {"question": "d", "choices": choices, "answerKey": "AB"[answer]},
        "openbookqa": {"question_stem": "d", "choices": choices, "answerKey": "AB"[answer]},
        "piqa": {"goal": "d", "sol1": "b", "sol2": "c", "label": answer},
        "winogrande_xl": {
            "sentence": "d _ e",
            "option1": "b",
            "option2": "c",
            "answer": "12"[answer],
        },
        "mathqa": {"Problem": "d", "options": "a ) b , e ) c", "correct": "ab"[answer]},
        "hellaswag": {"activity_label": "d", "ctx": "e", "endings": endings, "label": str(answer)},
    }


def test_six_tasks_from_local_files(llama, tmp_path, monkeypatch):
    """Each question appears twice with opposite answers, so any model gets exactly half right."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # These dependencies of lm-eval have no wheels, and the six tasks must not need them.
    for module in ("rouge_score", "sqlitedict", "word2number"):
        monkeypatch.setitem(sys.modules, module, None)
    for name, question in build_questions(0).items():
        write_records(tmp_path / f"{name}.jsonl.gz", [question, build_questions(1)[name]])
    result = evaluate(llama, tasks=list(TASKS), task_files=tmp_path)
    scores = {name: (score.accuracy, score.questions) for name, score in result.tasks.items()}
    assert scores == dict.fromkeys(TASKS, (0.5, 2))
    write_records(tmp_path / "piqa.jsonl.gz", [build_questions(0)["mathqa"]])
    with pytest.raises(DataError, match="not the records of piqa"):
        evaluate(llama, tasks=["piqa"], task_files=tmp_path)


def test_remote_code_runs_only_if_trusted(text_path, tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.CustomConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit('ran')")
    with pytest.raises(RunError, match="trust_remote_code=True"):
        evaluate(tmp_path, text_path)
