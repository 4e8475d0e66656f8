"""A drafter learns from the model's own distribution, with Gemma 2's cap on the logits."""

import torch

from redraft.checkpoints.checkpoint import open_model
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
    data, counts = Shard(tokens, hidden, torch.zeros_like(tokens)), torch.ones(len(head))

    student = ReDrafterStudent(ReDrafterDesign(), head, head, counts, data, soft_cap=CAP)
    torch.testing.assert_close(student.labels(data, tokens), expected)
    tapped = data._replace(hidden=hidden.repeat(1, 4))
    student = Eagle3Student(Eagle3Design(), checkpoint, counts, tapped)
    kept = expected[:, student.drafter.vocabulary]
    torch.testing.assert_close(student.labels(hidden), kept / kept.sum(-1, keepdim=True))
