// The few calls that the kernels make to ONNX Runtime, which its wheel has no header for.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *Call;    // one run of one node
typedef void *Status;  // NULL for success
typedef void (*Work)(void *job, size_t task);

typedef struct {
    void *data;
    int64_t size[4];
} Tensor;

// One of the node's inputs, which has at most four axes. One that is left out is all zeros.
Tensor input_of(Call call, size_t index);
// Makes the node's first output. If that fails it returns why.
Status output_of(Call call, const int64_t *shape, size_t rank, float **data);
Status second_output_of(Call call, const int64_t *shape, size_t rank, float **data);
// Calls `work(job, task)` for each task, on ONNX Runtime's threads.
Status in_parallel(Call call, Work work, size_t tasks, void *job);
Status failure_of(const char *message);
Status out_of_memory(void);

// The kernels, which host.c registers.
Status matmul_bf16(void *kernel, Call call);
Status matmul_bf12(void *kernel, Call call);
Status matmul_fp16(void *kernel, Call call);
Status matmul_int8(void *kernel, Call call);
Status matmul_int4(void *kernel, Call call);
Status matmul_int4_fp16(void *kernel, Call call);
Status look_up_bf16(void *kernel, Call call);
Status look_up_bf12(void *kernel, Call call);
Status look_up_fp16(void *kernel, Call call);
Status rotate_and_store(void *kernel, Call call);
Status experts_bf16(void *kernel, Call call);
Status experts_fp16(void *kernel, Call call);
Status expert_product_fp32(void *kernel, Call call);
Status expert_product_bf16(void *kernel, Call call);
Status expert_product_fp16(void *kernel, Call call);
Status expert_product_int8(void *kernel, Call call);
Status expert_product_int4(void *kernel, Call call);
Status attend_packed_linear(void *kernel, Call call);
Status attend_packed_paged(void *kernel, Call call);
Status attend_packed_int8(void *kernel, Call call);
Status attend_linear(void *kernel, Call call);
Status attend_paged(void *kernel, Call call);
