import torch

from mixwell_server.base.staging import mark_queued_work, stage, staging_buffer


def test_tensors_of_any_type_and_strides_are_staged_end_to_end(real_device):
    source = torch.randn(3, 1001, 5, device=real_device).exp()
    mark_queued_work(source.device)()

    def tensors():
        yield from (source[:, 7] > 1, source[..., 2].double(), source[:0], source[:1, :1, 1], source.log())

    expected = b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors())
    with staging_buffer(real_device, len(expected) + 9) as buffer:
        assert buffer.is_pinned() == (real_device.type == "cuda")
        assert stage(real_device, tensors(), buffer).tobytes() == expected
