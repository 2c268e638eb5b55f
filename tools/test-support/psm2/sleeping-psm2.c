/* A stand-in for libpsm2 10.x on a host with no adapter: whatever looks for one takes 15 s to fail.
 * If SLEEPING_PSM2_MARK names a file, loading the library creates it.
 *
 *   cc -shared -fPIC -o FOLDER/libpsm2.so.2 tools/test-support/psm2/sleeping-psm2.c; export LD_LIBRARY_PATH=FOLDER
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, DEVICE_FAILURE = 23 };

__attribute__((constructor)) static void mark(void) {
    const char *path = getenv("SLEEPING_PSM2_MARK");
    FILE *file = path ? fopen(path, "w") : NULL;
    if (file) fclose(file);
}

static void wait_for_device(void) {
    sleep(15);
    fputs("hfi_wait_for_device: The /dev/hfi1_0 device failed to appear after 15.0 seconds\n", stderr);
}

int psm2_ep_num_devunits(unsigned *units) { wait_for_device(); *units = 0; return OK; }
int psm2_ep_open(void) { wait_for_device(); return DEVICE_FAILURE; }
const char *psm2_error_get_string(void) { return "Failure in initializing endpoint"; }

#define SUCCEEDS(name) int psm2_##name(void) { return OK; }
SUCCEEDS(init) SUCCEEDS(finalize) SUCCEEDS(error_register_handler) SUCCEEDS(ep_open_opts_get_defaults)

/* These need an open endpoint. */
#define UNREACHABLE(name) void psm2_##name(void) { abort(); }
UNREACHABLE(ep_connect) UNREACHABLE(ep_close) UNREACHABLE(mq_init) UNREACHABLE(mq_finalize)
UNREACHABLE(mq_getopt) UNREACHABLE(mq_send) UNREACHABLE(mq_isend) UNREACHABLE(mq_irecv)
UNREACHABLE(mq_ipeek) UNREACHABLE(mq_test) UNREACHABLE(mq_get_stats)
