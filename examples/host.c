/* Runs a model on onnxmask's library from several threads. It needs the headers of onnxruntime 1.23 or later.
 *
 *     host LIBRARY MODEL THREADS RESULT [SHAPE FILE]...
 *
 * Each of the model's inputs, in order, is a shape such as 2x128 and a file of raw elements. The first output is
 * written to RESULT in the same way, and onnxruntime's profile next to it.
 */
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_INPUT_COUNT = 64, MAX_RANK = 64, MAX_THREAD_COUNT = 64 };

static const OrtApi *ort;
static OrtSession *session;
static OrtAllocator *allocator;
static char *input_names[MAX_INPUT_COUNT], *output_name;
static OrtValue *inputs[MAX_INPUT_COUNT];
static size_t input_count;

static void require(int condition, const char *message) {
  if (!condition) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
  }
}

static void check_status(OrtStatus *status) { require(!status, status ? ort->GetErrorMessage(status) : ""); }

static void read_input(size_t index, char *shape, const char *path) {
  int64_t dims[MAX_RANK];
  size_t rank = 0, size;
  for (char *dim = strtok(shape, "x"); dim && rank < MAX_RANK; dim = strtok(NULL, "x")) dims[rank++] = atoll(dim);

  OrtTypeInfo *info;
  const OrtTensorTypeAndShapeInfo *tensor;
  ONNXTensorElementDataType type;
  check_status(ort->SessionGetInputName(session, index, allocator, &input_names[index]));
  check_status(ort->SessionGetInputTypeInfo(session, index, &info));
  check_status(ort->CastTypeInfoToTensorInfo(info, &tensor));
  check_status(ort->GetTensorElementType(tensor, &type));
  ort->ReleaseTypeInfo(info);

  void *data;
  check_status(ort->CreateTensorAsOrtValue(allocator, dims, rank, type, &inputs[index]));
  check_status(ort->GetTensorMutableData(inputs[index], &data));
  check_status(ort->GetTensorSizeInBytes(inputs[index], &size));
  FILE *file = fopen(path, "rb");
  require(file && fread(data, 1, size, file) == size, "an input's file is missing or too short");
  fclose(file);
}

static void *run_session(void *result) {
  check_status(ort->Run(session, NULL, (const char *const *)input_names, (const OrtValue *const *)inputs, input_count,
                        (const char *const *)&output_name, 1, result));
  return NULL;
}

int main(int argc, char **argv) {
  require(argc >= 5, "usage: host LIBRARY MODEL THREADS RESULT [SHAPE FILE]...");
  int thread_count = atoi(argv[3]);
  require(thread_count > 0 && thread_count <= MAX_THREAD_COUNT, "THREADS must be from 1 to 64");

  OrtEnv *environment;
  OrtSessionOptions *options;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  check_status(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &environment));
  check_status(ort->CreateSessionOptions(&options));
  check_status(ort->EnableProfiling(options, argv[4]));
  check_status(ort->RegisterCustomOpsLibrary_V2(options, argv[1])); /* the one line that onnxmask needs */
  check_status(ort->CreateSession(environment, argv[2], options, &session));

  check_status(ort->GetAllocatorWithDefaultOptions(&allocator));
  check_status(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  check_status(ort->SessionGetInputCount(session, &input_count));
  require(input_count <= MAX_INPUT_COUNT && (size_t)argc == 5 + 2 * input_count,
          "give a SHAPE and a FILE for each input");
  for (size_t i = 0; i < input_count; i++) read_input(i, argv[5 + 2 * i], argv[6 + 2 * i]);

  pthread_t threads[MAX_THREAD_COUNT];
  OrtValue *results[MAX_THREAD_COUNT] = {NULL};
  for (int i = 0; i < thread_count; i++)
    require(!pthread_create(&threads[i], NULL, run_session, &results[i]), "pthread_create failed");
  for (int i = 0; i < thread_count; i++) pthread_join(threads[i], NULL);

  void *first, *other;
  size_t size;
  check_status(ort->GetTensorMutableData(results[0], &first));
  check_status(ort->GetTensorSizeInBytes(results[0], &size));
  for (int i = 1; i < thread_count; i++) {
    check_status(ort->GetTensorMutableData(results[i], &other));
    require(!memcmp(first, other, size), "the threads returned different outputs");
  }
  FILE *file = fopen(argv[4], "wb");
  require(file && fwrite(first, 1, size, file) == size && !fclose(file), "RESULT cannot be written");

  for (int i = 0; i < thread_count; i++) ort->ReleaseValue(results[i]);
  for (size_t i = 0; i < input_count; i++) {
    ort->ReleaseValue(inputs[i]);
    check_status(ort->AllocatorFree(allocator, input_names[i]));
  }
  check_status(ort->AllocatorFree(allocator, output_name));
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return 0;
}
