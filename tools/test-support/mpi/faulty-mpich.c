/* MPICH with faults, for --mpi-library. FAULT chooses that of MPI_Allreduce on rank 1. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
	const char *fault = getenv("FAULT");
	int rank, code;

	PMPI_Comm_rank(comm, &rank);
	if (rank != 1 || count < 16)
		return PMPI_Allreduce(in, out, count, type, op, comm);
	fprintf(stderr, "the library's own words\n");
	if (!strcmp(fault, "abort"))
		PMPI_Abort(comm, 7);
	while (!strcmp(fault, "hang"))
		pause();
	code = PMPI_Allreduce(in, out, count, type, op, comm);
	*(char *)out ^= 1;
	return strcmp(fault, "error") ? code : MPI_ERR_COUNT;
}

int MPI_Sendrecv(const void *in, int count, MPI_Datatype type, int to, int tag, void *out, int room,
		 MPI_Datatype out_type, int from, int out_tag, MPI_Comm comm, MPI_Status *status)
{
	int code = PMPI_Sendrecv(in, count, type, to, tag, out, room, out_type, from, out_tag, comm, status);

	*(char *)out ^= 1;
	return code;
}
