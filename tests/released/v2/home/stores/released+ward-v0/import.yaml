# To repeat this import: offline-rl import --config FILE --force
format_version: 1
name: released/ward-v0
files:
- /project/logs/ward1.csv
- /project/logs/ward2.csv
observation: pulse,state,position
action: drug
reward: gain
episode: patient
time: day
action_mask: can_*
propensity: chance
ends: terminal
