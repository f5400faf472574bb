// RLtools' PPO (with -DWORK_PPO) or SAC on its own Pendulum. rltools.py gives the workload as the WORK_ macros.
// For each line of input it does one iteration, and prints the steps taken and the mean reward of the latest batch.

// The order matters: a template sees only the operations declared before it, so the BLAS ones must come first.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
#ifdef WORK_PPO
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
#else
#include <rl_tools/nn/layers/sample_and_squash/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/algorithms/sac/loop/core/operations_generic.h>
#endif

#include <iostream>
#include <limits>
#include <memory>
#include <string>

namespace rlt = rl_tools;
using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Numbers = rlt::numeric_types::Policy<float>;
using Random = Device::SPEC::RANDOM::ENGINE<>;
using Pendulum = rlt::rl::environments::Pendulum<rlt::rl::environments::pendulum::Specification<float, Index>>;

struct Adam : rlt::nn::optimizers::adam::DEFAULT_PARAMETERS_TENSORFLOW<Numbers> {
    static constexpr float ALPHA = WORK_LR;
};

// What both algorithms share. Their networks have two hidden layers and ReLU by default.
template <typename Defaults>
struct Shared : Defaults {
    static constexpr Index ACTOR_HIDDEN_DIM = WORK_WIDTH, CRITIC_HIDDEN_DIM = WORK_WIDTH;
    static constexpr Index STEP_LIMIT = std::numeric_limits<int>::max();
    static constexpr Index EPISODE_STEP_LIMIT = Pendulum::EPISODE_STEP_LIMIT;
};

#ifdef WORK_PPO
namespace algorithm = rlt::rl::algorithms::ppo;

struct Work : Shared<algorithm::loop::core::DefaultParameters<Numbers, Index, Pendulum>> {
    static constexpr Index N_ENVIRONMENTS = WORK_NUM_ENVS, ON_POLICY_RUNNER_STEPS_PER_ENV = WORK_ROLLOUT_STEPS;
    static constexpr Index DATASET_SIZE = WORK_NUM_ENVS * WORK_ROLLOUT_STEPS, BATCH_SIZE = WORK_MINIBATCH_SIZE;
    using OPTIMIZER_PARAMETERS = Adam;
    struct PPO_PARAMETERS : algorithm::DefaultParameters<Numbers, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = WORK_EPOCHS;
        static constexpr float GAMMA = WORK_GAMMA, INITIAL_ACTION_STD = 1, ACTION_ENTROPY_COEFFICIENT = 0;
    };
};
constexpr Index CALLS_PER_ITERATION = 1, REWARDS = Work::DATASET_SIZE;

auto& latest_rewards(auto& state) { return state.on_policy_runner_dataset.rewards; }
#else
namespace algorithm = rlt::rl::algorithms::sac;

struct Work : Shared<algorithm::loop::core::DefaultParameters<Numbers, Index, Pendulum>> {
    static constexpr Index N_WARMUP_STEPS = WORK_WARMUP_STEPS, REPLAY_BUFFER_CAP = WORK_REPLAY_SIZE;
    static constexpr Index N_WARMUP_STEPS_CRITIC = WORK_WARMUP_STEPS, N_WARMUP_STEPS_ACTOR = WORK_WARMUP_STEPS;
    static constexpr bool COLLECT_EPISODE_STATS = false;
    using ACTOR_OPTIMIZER_PARAMETERS = Adam;
    using CRITIC_OPTIMIZER_PARAMETERS = Adam;
    using ALPHA_OPTIMIZER_PARAMETERS = Adam;
    struct SAC_PARAMETERS : algorithm::DefaultParameters<Numbers, Index, Pendulum::ACTION_DIM> {
        static constexpr Index ACTOR_BATCH_SIZE = WORK_MINIBATCH_SIZE, CRITIC_BATCH_SIZE = WORK_MINIBATCH_SIZE;
    };
};
constexpr Index CALLS_PER_ITERATION = WORK_ROLLOUT_STEPS, REWARDS = WORK_MINIBATCH_SIZE;

auto& latest_rewards(auto& state) { return state.critic_batch.rewards; }
#endif

using Loop = algorithm::loop::core::Config<Numbers, Index, Random, Pendulum, Work>;

int main() {
    Device device;
    auto state = std::make_unique<Loop::State<Loop>>();
    rlt::malloc(device, *state);
    rlt::init(device, *state, 0);
    for (std::string line; std::getline(std::cin, line);) {
        for (Index call = 0; call < CALLS_PER_ITERATION; call++) rlt::step(device, *state);
        float reward = rlt::sum(device, latest_rewards(*state)) / REWARDS;
        std::cout << CALLS_PER_ITERATION * Loop::ENVIRONMENT_STEPS_PER_LOOP_STEP << ' ' << reward << std::endl;
    }
}
