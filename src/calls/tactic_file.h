/* The file that keeps tuned tactics from one run to the next. A `chosen` path is as in <godwit/tune.h>. */
#pragma once

#include "formats/file.h"
#include "ops/tactics.h"

/* Empty where there is to be no file. */
gw_status gw_tactic_file_path(const char *chosen, const gw_device *device, gw_path *out, gw_error *err);

/* Adds the file's tactics for this device. Whatever is wrong with the file is a notice, and no failure. */
gw_status gw_tactic_file_load(const char *chosen, const gw_device *device, gw_warning_fn warning, void *user,
                              gw_tactics *into, gw_error *err);

/* Merges the tactics into the file. It refuses to replace anything but a tactic file, whole or damaged, of a version
 * that it knows. */
gw_status gw_tactic_file_save(const char *chosen, const gw_device *device, const gw_tactics *tactics, gw_error *err);
