/* Jobs whose size is a parameter, and what they cost. They are cases of the conformance harness:
 *
 *     SIZE=NUMBER jobs TOPIC::JOB[::processes]
 *
 * A job checks its own outcome, and prints its figures as lines of a name and a number. The tests
 * run the jobs small, and `cargo xtask bench` at full size. */
#pragma once
#include "../conformance/harness/fixture.h"

long job_size(void);
/* Only side 0 prints. */
void figure(const char *name, double value);

/* Seconds of CPU, for all threads of this process. */
double cpu(void);
/* This process's private pages and its share of shared ones, in bytes. */
long resident(void);
/* The bytes that malloc has handed out, and this process's share of shared pages. */
long allocated(void);
int descriptors(void);

/* Keeps this thread to one of the CPUs that it may use, counted from 0. */
void pin(int number);
/* The next completion, which must be a success. It never sleeps. */
struct ibv_wc spin(struct ibv_cq *cq);
/* An end for another QP, with the CQ and the buffer of `model`. */
struct end beside(const struct end *model, struct ibv_qp *qp);
struct ibv_qp *new_qp(struct ibv_cq *cq);
