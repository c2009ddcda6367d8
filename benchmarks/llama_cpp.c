// Scores token paths with llama.cpp's library, which has no program that gives a text's total.
//
// usage: llama_cpp MODEL.gguf THREADS
// It reads a count of paths, then each one's length, first scored place and tokens. It prints their
// totals on one line, and waits for more.

#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// A batch takes paths until it has enough tokens, and so usually fits one step of 512.
enum { ENOUGH_TOKENS = 400, MOST_TOKENS = 4096, MOST_PATHS = 64 };

static int next(void) {
    int number;
    if (scanf("%d", &number) != 1) exit(0);
    return number;
}

static float log_prob(const float *logits, int vocabulary, int target) {
    float peak = logits[0], sum = 0;
    for (int i = 0; i < vocabulary; i++) peak = fmaxf(peak, logits[i]);
    for (int i = 0; i < vocabulary; i++) sum += expf(logits[i] - peak);
    return logits[target] - peak - logf(sum);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    ggml_backend_load_all();
    struct llama_model_params defaults = llama_model_default_params();
    struct llama_model *model = llama_model_load_from_file(arguments[1], defaults);
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = MOST_TOKENS;
    settings.n_seq_max = MOST_PATHS;
    settings.kv_unified = true;
    settings.n_threads = settings.n_threads_batch = atoi(arguments[2]);
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    struct llama_batch batch = llama_batch_init(MOST_TOKENS, 0, 1);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), targets[MOST_TOKENS];

    for (;; puts(""), fflush(stdout)) {
        for (int left = next(); left;) {
            int paths = 0;
            for (batch.n_tokens = 0; left && paths < MOST_PATHS; left--, paths++) {
                if (batch.n_tokens >= ENOUGH_TOKENS) break;
                int length = next(), start = next(), token = next();
                if (batch.n_tokens + length > MOST_TOKENS) return 1;
                for (int place = 0; place < length - 1; place++) {
                    int i = batch.n_tokens++;
                    batch.token[i] = token;
                    batch.pos[i] = place;
                    batch.n_seq_id[i] = 1;
                    batch.seq_id[i][0] = paths;
                    batch.logits[i] = place + 1 >= start;
                    token = targets[i] = next();
                }
            }
            llama_memory_clear(llama_get_memory(context), false);
            if (llama_decode(context, batch)) return 1;
            double totals[MOST_PATHS] = {0};
            for (int i = 0; i < batch.n_tokens; i++) {
                if (!batch.logits[i]) continue;
                float *logits = llama_get_logits_ith(context, i);
                totals[batch.seq_id[i][0]] += log_prob(logits, vocabulary, targets[i]);
            }
            for (int path = 0; path < paths; path++) printf("%f ", totals[path]);
        }
    }
}
