/* MPICH, for --mpi-library. Rank 0 lists in the file TRACE the calls that carry 777 bytes, each once. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void trace(const char *call, int count, int *listed)
{
	FILE *file;
	int rank;

	PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
	if (rank != 0 || count != 777 || *listed)
		return;
	*listed = 1;
	file = fopen(getenv("TRACE"), "a");
	fprintf(file, "%s\n", call);
	fclose(file);
}

#define TRACED(call, ...)                         \
	{                                         \
		static int listed;                \
		trace(#call, count, &listed);     \
		return PMPI_##call(__VA_ARGS__);  \
	}
#define MESSAGE int count, MPI_Datatype type, int peer, int tag

int MPI_Send(const void *data, MESSAGE, MPI_Comm comm)
TRACED(Send, data, count, type, peer, tag, comm)

int MPI_Recv(void *data, MESSAGE, MPI_Comm comm, MPI_Status *status)
TRACED(Recv, data, count, type, peer, tag, comm, status)

int MPI_Isend(const void *data, MESSAGE, MPI_Comm comm, MPI_Request *request)
TRACED(Isend, data, count, type, peer, tag, comm, request)

int MPI_Irecv(void *data, MESSAGE, MPI_Comm comm, MPI_Request *request)
TRACED(Irecv, data, count, type, peer, tag, comm, request)

int MPI_Sendrecv(const void *data, MESSAGE, void *into, int room, MPI_Datatype into_type, int from,
		 int from_tag, MPI_Comm comm, MPI_Status *status)
TRACED(Sendrecv, data, count, type, peer, tag, into, room, into_type, from, from_tag, comm, status)

int MPI_Sendrecv_replace(void *data, MESSAGE, int from, int from_tag, MPI_Comm comm, MPI_Status *status)
TRACED(Sendrecv_replace, data, count, type, peer, tag, from, from_tag, comm, status)
