"""A drafter learns from the model's own distribution, with Gemma 2's cap on the logits."""

import torch

from redraft.checkpoints.checkpoint import open_model
from redraft.training import data, hardware
from redraft.training.shards import Shard
from redraft.training.students.eagle3_student import Eagle3Design, Eagle3Student
from redraft.training.students.redrafter_student import ReDrafterDesign, ReDrafterStudent
from tests.support import families, tiny

CAP = 0.5


def test_the_labels_of_both_students(tmp_path):
    model = families.random_model("gemma2", final_logit_softcapping=CAP)
    checkpoint = open_model(str(tiny.save(model, tmp_path)), None, None)
    head, tokens = model.lm_head.weight.detach(), torch.arange(200)
    hidden = torch.randn(200, head.shape[1], generator=torch.Generator().manual_seed(0))
    expected = ((hidden @ head.T / CAP).tanh() * CAP).softmax(-1)
    assert not torch.allclose(expected, (hidden @ head.T).softmax(-1), atol=1e-3)
    shard = Shard(tokens, hidden, torch.zeros_like(tokens))
    counts = torch.ones(len(head))

    student = ReDrafterStudent(ReDrafterDesign(), head, head, counts, shard, soft_cap=CAP)
    torch.testing.assert_close(student.labels(shard, tokens), expected)
    tapped = shard._replace(hidden=hidden.repeat(1, 4))
    student = Eagle3Student(Eagle3Design(), checkpoint, counts, tapped)
    kept = expected[:, student.drafter.vocabulary]
    torch.testing.assert_close(student.labels(hidden), kept / kept.sum(-1, keepdim=True))


def test_self_play_samples_from_the_capped_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda: False)
    model = families.random_model("gemma2", final_logit_softcapping=CAP)
    checkpoint = open_model(str(tiny.save(model, tmp_path)))
    self_play = data._self_play(checkpoint, checkpoint.load_tokenizer(), prompts=None)
    lm_head = model.lm_head.weight.detach()
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(lm_head.shape[1], generator=generator)
    hidden *= 3 * CAP / (lm_head @ hidden).max()  # The cap bends the top logits, but ties none.
    top = (lm_head @ hidden).topk(40)
    temperature = 0.1
    expected = ((top.values / CAP).tanh() * CAP / temperature).softmax(-1)
    assert (top.values / temperature).softmax(-1)[0] > expected[0] + 0.1

    draws = 4000
    picks = self_play._pick(hidden.expand(draws, -1), [temperature] * draws, generator)
    shares = torch.tensor(picks).bincount(minlength=len(lm_head))[top.indices] / draws
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)
