/* psm2-loop SIZE ITERATIONS CPU CPU: the mean half round trip, in microseconds, of a ping-pong between
 * two processes that do nothing but call libpsm2. A tenth as many exchanges come first, untimed. */
#define _GNU_SOURCE
#include <psm2.h>
#include <psm2_mq.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NEED(condition) do { if (!(condition)) { fprintf(stderr, "failed: %s\n", #condition); exit(1); } } while (0)

static psm2_ep_t ep;
static psm2_mq_t mq;
static psm2_epaddr_t peer;

static void connect_over(int side_channel) {
    int major = PSM2_VERNO_MAJOR, minor = PSM2_VERNO_MINOR;
    psm2_uuid_t key = {1};
    psm2_epid_t own, far;
    psm2_error_t error;
    NEED(!psm2_init(&major, &minor));
    NEED(!psm2_ep_open(key, NULL, &ep, &own));
    NEED(!psm2_mq_init(ep, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &mq));
    NEED(write(side_channel, &own, sizeof own) == sizeof own);
    NEED(read(side_channel, &far, sizeof far) == sizeof far);
    NEED(!psm2_ep_connect(ep, 1, &far, NULL, &error, &peer, 10000000000));
}

/* Each receive is posted while the message before it travels. */
static void exchange(int leads, char *out, char *in, unsigned size, long count) {
    psm2_mq_req_t request;
    if (!leads) psm2_mq_irecv(mq, 0, ~0ULL, 0, in, size, NULL, &request);
    while (count--) {
        if (!leads) psm2_mq_wait(&request, NULL);
        psm2_mq_req_t sending = NULL;
        if (size <= 64) psm2_mq_send(mq, peer, 0, 0, out, size);
        else psm2_mq_isend(mq, peer, 0, 0, out, size, NULL, &sending);
        if (leads || count) psm2_mq_irecv(mq, 0, ~0ULL, 0, in, size, NULL, &request);
        if (sending) psm2_mq_wait(&sending, NULL);
        if (leads) psm2_mq_wait(&request, NULL);
    }
}

static char *filled(unsigned size, int byte) {
    void *buffer;
    NEED(!posix_memalign(&buffer, 4096, size + 1));
    return memset(buffer, byte, size + 1);
}

int main(int argc, char **argv) {
    NEED(argc == 5);
    unsigned size = atol(argv[1]);
    long count = atol(argv[2]);
    int sockets[2], status = 0;
    NEED(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    int leads = fork() > 0;
    alarm(60);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[4 - leads]), &cpus);
    NEED(!sched_setaffinity(0, sizeof cpus, &cpus));
    setenv("PSM2_DEVICES", "self,shm", 0);
    connect_over(sockets[leads]);

    char *out = filled(size, 1 + leads), *in = filled(size, 0);
    struct timespec start, end;
    exchange(leads, out, in, size, count / 10 + 1);
    clock_gettime(CLOCK_MONOTONIC, &start);
    exchange(leads, out, in, size, count);
    clock_gettime(CLOCK_MONOTONIC, &end);
    NEED(size == 0 || in[size - 1] == 2 - leads);
    psm2_ep_close(ep, PSM2_EP_CLOSE_GRACEFUL, 1000000000);
    psm2_finalize();
    if (!leads) return 0;
    printf("%.4f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count / 2);
    wait(&status);
    return status != 0;
}
