/* Threads and forked children share one model. */
#include "orders.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENTS = 8, ORDERS = 6, TURNS = 12, TURNS_A_SESSION = 4 };

static outcome wanted[ORDERS];

static order order_of(task t, int number)
{
    return (order){t, .seed = (uint64_t)number, .inputs = 1 + number % (t == TRANSCRIBE ? 2 : 5),
                   .longest = 4 + 7 * number};
}

static gw_model *open_and_rehearse(const setting *s)
{
    gw_model *model;
    gw_session *session;
    assert_int_equal(open_model(s->service->model, s->device, GW_DTYPE_AUTO, 2, &model, NULL), GW_OK);
    assert_int_equal(gw_session_create(model, NULL, &session, NULL), GW_OK);
    for (int number = 0; number < ORDERS; number++)
        assert_int_equal(serve(model, session, order_of(s->service->task, number), &wanted[number]), GW_OK);
    gw_session_destroy(session);
    return model;
}

typedef struct client {
    const setting *setting;
    const gw_model *model;
    int index;
    pthread_t thread;
    outcome found;
    char complaint[1200];
} client;

/* One client cancels, one sends a bad id, and one loads and closes a model of its own. */
static void take_turn(client *c, gw_session *session, int turn)
{
    static const gw_status due[] = {[NO_MISHAP] = GW_OK, [CANCELLED] = GW_CANCELLED, [BAD_ID] = GW_INVALID};
    const int number = (turn + c->index) % ORDERS;
    order o = order_of(c->setting->service->task, number);
    o.mishap = turn % 2 == 0 && c->index <= BAD_ID ? (mishap)c->index : NO_MISHAP;
    gw_status status = serve(c->model, session, o, &c->found);
    if (c->index == 0 && status == GW_OK) {
        gw_model *own;
        status = open_model(c->setting->service->model, c->setting->device, GW_DTYPE_AUTO, 1, &own, &c->found.err);
        gw_model_close(own);
    }
    if (status == GW_OK && !agree(&c->found, &wanted[number], 0))
        (void)snprintf(c->complaint, sizeof c->complaint, "turn %d of client %d has other results", turn, c->index);
    else if (status != due[o.mishap])
        (void)snprintf(c->complaint, sizeof c->complaint, "turn %d of client %d gave status %d, not %d: %s", turn,
                       c->index, status, due[o.mishap], c->found.err.reason);
}

/* New sessions keep some threads allocating and freeing while others capture graphs. */
static void *be_client(void *argument)
{
    client *c = argument;
    gw_session *session = NULL;
    for (int turn = 0; turn < TURNS && !c->complaint[0]; turn++) {
        if (turn == 0 || (turn + c->index) % TURNS_A_SESSION == 0) {
            gw_session_destroy(session);
            (void)gw_session_create(c->model, NULL, &session, NULL);
        }
        take_turn(c, session, turn);
    }
    gw_session_destroy(session);
    return NULL;
}

static void eight_threads(void **state)
{
    static client clients[CLIENTS];
    const setting *s = setting_of(state);
    gw_model *model = open_and_rehearse(s);
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (client){.setting = s, .model = model, .index = i};
        assert_int_equal(pthread_create(&clients[i].thread, NULL, be_client, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENTS; i++)
        assert_int_equal(pthread_join(clients[i].thread, NULL), 0);
    gw_model_close(model);
    for (int i = 0; i < CLIENTS; i++)
        assert_string_equal(clients[i].complaint, "");
}

/* On a CPU the child goes on as its parent would. On a GPU it is told why it cannot. */
static bool child_behaves(const setting *s, gw_model *model, gw_session *inherited)
{
    static outcome found;
    const gw_status status = serve(model, inherited, order_of(s->service->task, 1), &found);
    const bool right = strcmp(s->device, "cpu") == 0 ? status == GW_OK && agree(&found, &wanted[1], 0)
                                                     : status == GW_UNSUPPORTED && strstr(found.err.reason, "fork");
    gw_session_destroy(inherited);
    gw_model_close(model);
    return right;
}

static void a_forked_child(void **state)
{
    static outcome found;
    const setting *s = setting_of(state);
    gw_model *model = open_and_rehearse(s);
    gw_session *session;
    int status = 0;
    assert_int_equal(gw_session_create(model, NULL, &session, NULL), GW_OK);
    assert_int_equal(serve(model, session, order_of(s->service->task, 1), &found), GW_OK);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!child_behaves(s, model, session));
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(serve(model, session, order_of(s->service->task, 2), &found), GW_OK);
    assert_true(agree(&found, &wanted[2], 0));
    gw_session_destroy(session);
    gw_model_close(model);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest each[] = {cmocka_unit_test(eight_threads), cmocka_unit_test(a_forked_child)};
    return run_service_tests(argc, argv, each, GW_COUNT(each), NULL, 0);
}
