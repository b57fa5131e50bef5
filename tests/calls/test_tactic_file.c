/* The tactic file, for devices that are only described. */
#include "calls/tactic_file.h"
#include "scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static const gw_device cpu = {.kind = GW_CPU, .processors = 4, .name = "cpu", .description = "Example CPU"};
static const gw_device h100 = {
    .kind = GW_CUDA, .sm = 90, .processors = 132, .max_shared_bytes = 232448, .description = "NVIDIA H100 80GB HBM3"};

static gw_error err, notice;
static gw_tactics loaded;

static void keep_notice(void *user, const char *message)
{
    (void)user;
    gw_error_set(&notice, "%s", message);
}

static size_t load(const char *path, const gw_device *device)
{
    gw_tactics_release(&loaded);
    notice.reason[0] = '\0';
    assert_int_equal(gw_tactic_file_load(path, device, keep_notice, NULL, &loaded, &err), GW_OK);
    return loaded.count;
}

static gw_tuned entry_for(const gw_device *device, int32_t n, float microseconds)
{
    const gw_dtype type = device->kind == GW_CPU ? GW_F32 : GW_F16;
    const gw_gemm_key key = {.m = 8,
                             .n = n,
                             .k = 512,
                             .x_dtype = (int32_t)type,
                             .w_dtype = (int32_t)type,
                             .y_dtype = (int32_t)type,
                             .overlap_ratio = GW_RATIO_AUTO,
                             .prefetch_ratio = GW_RATIO_AUTO};
    gw_choice choice;
    assert_int_equal(gw_gemm_key_choose(&key, device, &choice, &err), GW_OK);
    return (gw_tuned){key, choice.kernel, choice.tactic, microseconds};
}

static gw_status save(const char *path, const gw_device *device, gw_tuned entry)
{
    return gw_tactic_file_save(path, device, &(gw_tactics){&entry, 1, 1}, &err);
}

/* Lasts until the next call. */
static char *text_of(const char *path)
{
    static char text[1 << 16];
    gw_file file;
    assert_int_equal(gw_file_read(path, sizeof text - 1, &file, &err), GW_OK);
    memcpy(text, file.data, file.size + 1);
    gw_file_close(&file);
    return text;
}

static const char *write_changed(const char *text, const char *old, const char *new)
{
    static char changed[1 << 16];
    const char *at = strstr(text, old);
    assert_non_null(at);
    (void)snprintf(changed, sizeof changed, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old));
    return scratch_write_text("tactics.json", changed);
}

static const char *write_version_1(void)
{
    char kernels[GW_KERNEL_SET_BYTES];
    gw_kernel_set(&cpu, kernels);
    return write_changed(text_of(STORED_FILES "/tactics-version-1.json"), "KERNEL SET", kernels);
}

static void version_1_is_read_and_written(void **state)
{
    (void)state;
    const gw_gemm_key full = {.m = 48,
                              .n = 15,
                              .k = 768,
                              .x_dtype = GW_E4M3,
                              .w_dtype = GW_E4M3,
                              .y_dtype = GW_BF16,
                              .x_scaling = GW_SCALE_ROW,
                              .w_scaling = GW_SCALE_TENSOR,
                              .activation = GW_GELU_TANH,
                              .bias = 1,
                              .residual = 1,
                              .x_moments = 1,
                              .residual_moments = 1,
                              .y_moments = 1,
                              .fast_accumulation = 1,
                              .constant_weights = 1,
                              .unaligned = GW_Y_UNALIGNED | GW_RESIDUAL_UNALIGNED,
                              .overlap_ratio = 0.25F,
                              .prefetch_ratio = -1,
                              .kernel = "cpu_plain"};
    const char *path = write_version_1();
    for (size_t count = 2; count <= 3; count++) {
        assert_int_equal(load(path, &cpu), count);
        assert_string_equal(notice.reason, "");
        const gw_tuned *found = gw_tactics_find(&loaded, &full);
        assert_non_null(found);
        assert_true(found->microseconds == 61.5F && found->tactic.overlap_ratio == 0.25F);
        assert_int_equal(save(path, &cpu, entry_for(&cpu, 96, 7)), GW_OK);
    }
    assert_non_null(strstr(text_of(path), "sm90_split"));
}

static void stale_and_damaged_tactics_are_dropped(void **state)
{
    (void)state;
    static const struct {
        const char *old, *new, *words;
        size_t left;
    } cases[] = {
        {"Example CPU", "Another CPU", "they are for \"NVIDIA H100 80GB HBM3\" with 132 processors", 0},
        {"\"processors\": 4", "\"processors\": 5", "this is \"Example CPU\" with 4", 0},
        {"4,\n      \"kernels\": \"", "4,\n      \"kernels\": \"0.0.9", "for the kernel set 0.0.9", 0},
        {"\"version\": 1", "\"version\": 2", "it has version 2", 0},
        {"godwit-tactics", "other-tactics", "is not \"godwit-tactics\"", 0},
        {"cpu_plain", "cpu_magic", "1 of its 2 tactics is dropped: there is no kernel cpu_magic", 1},
        {"cpu_plain", "cuda_simt", "cuda_simt needs a GPU", 1},
        {"\"microseconds\": 2", "\"tile_m\": 7, \"microseconds\": 2", "cpu_plain has no such tactic", 1},
        {"\"microseconds\": 2", "\"overlap_ratio\": 3, \"microseconds\": 2", "overlap_ratio is 3", 1},
        {"\"microseconds\": 2", "\"microseconds\": NaN", "no GEMM takes", 1},
        {"\"k\": 32", "\"k\": -32", "\"k\"", 1},
        {"\"k\": 32", "\"k\": 0", "k is 0", 1},
        {"gelu_tanh", "swish", "\"swish\", which is unknown", 1},
    };
    for (size_t i = 0; i < GW_COUNT(cases); i++) {
        const char *path = write_changed(text_of(write_version_1()), cases[i].old, cases[i].new);
        assert_int_equal(load(path, &cpu), cases[i].left);
        assert_reason(&notice, cases[i].words);
        assert_reason(&notice, "tactics.json");
    }
    assert_int_equal(load("/nowhere/tactics.json", &cpu), 0);
    assert_reason(&notice, "/nowhere/tactics.json");
}

static void a_file_cut_short_is_dropped_and_can_be_replaced(void **state)
{
    (void)state;
    const char *text = text_of(write_version_1());
    for (size_t size = 0; size < strlen(text) - 1; size += size < 40 ? 13 : 171) {
        const char *path = scratch_write("cut.json", text, size);
        assert_int_equal(load(path, &cpu), 0);
        assert_reason(&notice, "its tactics are dropped");
        assert_int_equal(save(path, &cpu, entry_for(&cpu, 64, 1)), GW_OK);
        assert_int_equal(load(path, &cpu), 1);
    }
}

static void other_files_are_never_replaced(void **state)
{
    (void)state;
    static const char *const texts[] = {"{\"model_type\": \"bert\"}", "notes",
                                        "{\"format\": \"godwit-tactics\", \"version\": 2}",
                                        "{\"format\": \"godwit-tactics\" \"version\": 1\n}\n"};
    for (size_t i = 0; i < GW_COUNT(texts); i++) {
        const char *path = scratch_write_text("other.json", texts[i]);
        assert_int_not_equal(save(path, &cpu, entry_for(&cpu, 64, 1)), GW_OK);
        assert_reason(&err, "is left as it is");
        assert_string_equal(text_of(path), texts[i]);
    }
    assert_int_equal(save(scratch_dir(), &cpu, entry_for(&cpu, 64, 1)), GW_BAD_FILE);
    assert_int_equal(save("", &cpu, entry_for(&cpu, 64, 1)), GW_INVALID);
}

static void saving_keeps_links_and_modes(void **state)
{
    (void)state;
    gw_path link;
    struct stat found;
    const char *target = scratch_write_text("target.json", "");
    assert_int_equal(gw_path_join(scratch_dir(), "link.json", &link, &err), GW_OK);
    assert_int_equal(symlink(target, link.text) | chmod(target, 0640), 0);
    assert_int_equal(save(link.text, &cpu, entry_for(&cpu, 64, 1)), GW_OK);
    assert_int_equal(save(link.text, &cpu, entry_for(&cpu, 64, 3)), GW_OK);
    assert_int_equal(load(target, &cpu), 1);
    assert_true(loaded.entries[0].microseconds == 3);
    assert_true(stat(target, &found) == 0 && (found.st_mode & 0777) == 0640);
}

static void processes_that_save_at_once_lose_nothing(void **state)
{
    (void)state;
    enum { WRITERS = 4, SAVES = 10 };
    gw_path path;
    assert_int_equal(gw_path_join(scratch_dir(), "made/on/demand.json", &path, &err), GW_OK);
    for (int writer = 0; writer < WRITERS; writer++) {
        if (fork() != 0)
            continue;
        for (int i = 1; i <= SAVES; i++)
            if (save(path.text, &cpu, entry_for(&cpu, writer * SAVES + i, 1)) != GW_OK || !load(path.text, &cpu))
                _exit(1);
        _exit(0);
    }
    for (int writer = 0, status; writer < WRITERS; writer++)
        assert_true(wait(&status) > 0 && status == 0);
    assert_int_equal(load(path.text, &cpu), WRITERS * SAVES);
    assert_int_equal(remove(path.text), 0);
    *strrchr(path.text, '/') = '\0';
    assert_int_equal(rmdir(path.text), 0); /* no temporary file is left */
}

static void a_gpu_takes_the_tuned_tactic(void **state)
{
    (void)state;
    if (!GW_WITH_CUDA)
        skip();
    gw_tuned tuned = entry_for(&h100, 768, 2);
    gw_problem problem = gw_gemm_of_key(&tuned.key);
    gw_candidate offered[GW_MAX_TACTICS];
    const int count = gw_op_candidates(&gw_gemm_op, tuned.kernel, &h100, &problem, offered);
    tuned.tactic = offered[gw_same_tiling(offered[0].tactic, tuned.tactic) ? count - 1 : 0].tactic;
    tuned.tactic.overlap_ratio = 0.3F;
    tuned.tactic.prefetch_ratio = 0.7F;
    const char *path = scratch_write_text("gpu.json", "");
    assert_int_equal(save(path, &h100, tuned), GW_OK);
    assert_int_equal(load(path, &h100), 1);

    const gw_preferences preferences = {.tactics = loaded};
    gw_choice choice;
    problem.gemm.m = 5;
    assert_int_equal(gw_choose_preferred(&preferences, &gw_gemm_op, &h100, &problem, &choice, &err), GW_OK);
    assert_memory_equal(&choice.tactic, &tuned.tactic, sizeof tuned.tactic);
    problem.gemm.n = 512;
    assert_int_equal(gw_choose_preferred(&preferences, &gw_gemm_op, &h100, &problem, &choice, &err), GW_OK);
    assert_true(choice.tactic.prefetch_ratio != 0.7F);

    gw_tuned recalled;
    tuned.key.overlap_ratio = tuned.tactic.overlap_ratio = -1;
    assert_true(gw_tactics_recall(&loaded, &tuned.key, &recalled));
    assert_memory_equal(&recalled.tactic, &tuned.tactic, sizeof tuned.tactic);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_1_is_read_and_written),
        cmocka_unit_test(stale_and_damaged_tactics_are_dropped),
        cmocka_unit_test(a_file_cut_short_is_dropped_and_can_be_replaced),
        cmocka_unit_test(other_files_are_never_replaced),
        cmocka_unit_test(saving_keeps_links_and_modes),
        cmocka_unit_test(processes_that_save_at_once_lose_nothing),
        cmocka_unit_test(a_gpu_takes_the_tuned_tactic),
    };
    const int failures = cmocka_run_group_tests(tests, scratch_create, scratch_remove);
    gw_tactics_release(&loaded);
    return failures;
}
